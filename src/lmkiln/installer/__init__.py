"""Install a checkout of lmkiln with the PyTorch build that suits the machine."""
