"""One module for each stage of dvc.yaml: the `Settings` that it reads, and `run`, its work.

Every command reads all the settings, so each module imports what its work needs within `run`.
"""
