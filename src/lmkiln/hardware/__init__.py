"""What this machine is, and the plan by which it computes a recipe."""
