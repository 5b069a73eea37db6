"""transformers' models with our backends. Only modules of this package import transformers as they load."""
