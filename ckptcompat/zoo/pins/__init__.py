"""The references that a zoo records for itself."""
