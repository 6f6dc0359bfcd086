"""One thin module for each public call."""
