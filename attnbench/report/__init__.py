"""Views of results.json. Nothing here imports torch."""
