"""params.yaml, and the recipe that each stage gets from it and from the user's code and files."""
