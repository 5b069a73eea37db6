"""Which attention should I train with, for this model, on this GPU, and why?"""

__version__ = "0.1.0"
