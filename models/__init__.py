"""The built-in models. Each is one file; `settings` holds their sizes, without torch."""
