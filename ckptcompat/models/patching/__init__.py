"""Puts ckptcompat behind torch's own loading calls, for code that nobody edits."""
