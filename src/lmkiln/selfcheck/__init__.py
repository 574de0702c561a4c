"""`python -m lmkiln.selfcheck` proves a device, with no DVC and no network."""
