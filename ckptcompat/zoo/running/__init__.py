"""Runs the entries, on this machine or on a cluster."""
