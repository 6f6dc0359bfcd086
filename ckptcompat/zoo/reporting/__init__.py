"""Turns results into rows and documents."""
