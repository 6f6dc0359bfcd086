"""Checks every model of a zoo, each in processes of its own."""
