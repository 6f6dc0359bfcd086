"""Bytes, archives and atomic writes. Nothing here knows what a checkpoint is."""
