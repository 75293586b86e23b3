"""Tasks: examples, splits and difficulty."""
