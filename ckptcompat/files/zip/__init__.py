"""Zip archives, read and written a record at a time."""
