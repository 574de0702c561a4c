"""Pretrain small language models: one recipe, any hardware."""

import os

# Read before the seconds that torch takes to import, in which the parent may die unnoticed.
__version__ = "0.1.0"

FIRST_PARENT = os.getppid()
