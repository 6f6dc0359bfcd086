"""Works out an input for a model that is given none."""
