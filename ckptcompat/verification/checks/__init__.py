"""The checks on one device."""
