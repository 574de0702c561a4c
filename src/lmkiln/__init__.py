"""Train small language models: one recipe, any hardware.

`Workspace` trains a model, and `load` opens one. Both are imported on first use.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Workspace", "load"]

if TYPE_CHECKING:
    from lmkiln.api.model import load
    from lmkiln.api.workspace import Workspace
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = "model" if name == "load" else "workspace"
        return getattr(import_module(f"lmkiln.api.{module}"), name)

    def __dir__():
        return [*globals(), *__all__]


__version__ = "0.1.0"

# Read before the seconds that torch takes to import, in which the parent may die unnoticed.
FIRST_PARENT = os.getppid()

# An OpenMP thread that spins for work holds a core that its late partner needs, so one busy program
# can slow torch tenfold. This many spins still bridge the gap between two operators. OpenMP reads
# it when torch is first imported.
SPINS = "1000"
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
