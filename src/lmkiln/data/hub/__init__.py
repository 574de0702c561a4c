"""Data sets on the Hugging Face hub, fetched only as far as they are read."""
