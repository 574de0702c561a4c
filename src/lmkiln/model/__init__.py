"""One transformer: its shapes, storage, scoring and decoding."""
