"""Pretrain small language models: one recipe, any hardware."""
