"""What this machine is, and the terms in which a plan is stated."""
