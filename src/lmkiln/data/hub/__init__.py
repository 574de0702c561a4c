"""The Hugging Face hub: models, and data sets that are fetched only as far as they are read."""
