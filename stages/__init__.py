"""One module for each stage of dvc.yaml: read the recipe, call the library, write outputs."""
