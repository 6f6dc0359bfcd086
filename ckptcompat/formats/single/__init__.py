"""Containers that are one file."""
