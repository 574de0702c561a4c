"""Run the stages of dvc.yaml: the executor, their status and the display."""
