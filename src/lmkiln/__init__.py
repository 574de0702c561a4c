"""Pretrain small language models: one recipe, any hardware."""

import os

from lmkiln import moved

__version__ = "0.1.0"

# Read before the seconds that torch takes to import, in which the parent may die unnoticed.
FIRST_PARENT = os.getppid()

# An OpenMP thread that spins for work holds a core that its late partner needs, so one busy program
# can slow torch tenfold. This many spins still bridge the gap between two operators. OpenMP reads
# it when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

moved.install()
