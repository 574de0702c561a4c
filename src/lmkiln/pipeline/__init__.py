"""Parameters, recipes, the workspace and calls to DVC."""
