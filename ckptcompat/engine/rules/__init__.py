"""Rules, and the files that define them."""
