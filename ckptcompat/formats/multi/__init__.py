"""Containers that spread one checkpoint over several files."""
