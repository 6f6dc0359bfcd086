"""Asks the library that a model comes from for its own conversions."""
