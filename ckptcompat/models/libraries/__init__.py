"""Asks the library that a model comes from for its own conversions. No library is imported before its model."""
