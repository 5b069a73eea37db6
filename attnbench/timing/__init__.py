"""Trials: their speed and their memory."""
