"""transformers' models with our backends. Only this package imports transformers as it loads."""
