"""Containers: bytes to the lazy tree and back. Nothing here imports torch or knows of rules."""
