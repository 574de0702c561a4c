"""The Python API: `lmkiln.Workspace` and `lmkiln.load`. The commands are thin over it."""
