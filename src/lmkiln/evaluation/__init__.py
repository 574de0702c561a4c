"""Score a model on the validation text and on tasks."""
