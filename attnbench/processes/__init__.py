"""The child processes that do all work with torch, and their messages."""
