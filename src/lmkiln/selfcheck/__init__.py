"""`python -m lmkiln.selfcheck` checks that a device trains correctly, without DVC or a network."""
