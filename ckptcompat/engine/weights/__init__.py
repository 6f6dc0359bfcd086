"""Migrates one state dict."""
