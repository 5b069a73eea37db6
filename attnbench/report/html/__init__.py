"""report.html: one file that works offline."""

from attnbench.report.html.page import FILE_NAME, render

__all__ = ["FILE_NAME", "render"]
