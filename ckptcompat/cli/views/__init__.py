"""What each report looks like as text."""
