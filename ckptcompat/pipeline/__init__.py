"""Joins the formats to the engine: open a checkpoint, plan its migration, write the result."""
