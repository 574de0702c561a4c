"""The built-in transformer and a user's own model, behind one protocol: see `protocol.Model`."""
