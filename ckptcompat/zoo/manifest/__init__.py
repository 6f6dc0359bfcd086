"""Reads a manifest into entries, and finds its mistakes before any work starts."""
