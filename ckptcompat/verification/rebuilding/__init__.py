"""Makes a new model for each pass, without initialising or loading its weights again."""
