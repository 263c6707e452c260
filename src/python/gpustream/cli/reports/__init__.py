"""The forms in which `validate` prints its results."""
