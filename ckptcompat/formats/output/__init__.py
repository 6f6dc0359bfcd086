"""Writes a tree in the format that was asked for."""
