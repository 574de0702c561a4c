"""Conversations: reading them, holding some out, and packing them into rows."""
