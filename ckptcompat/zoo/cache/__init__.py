"""Keeps results, and knows what each depends on."""
