"""Muon and AdamW, for weights that are whole or divided between ranks."""
