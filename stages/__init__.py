"""One module for each stage of dvc.yaml: read the recipe, call the library, write outputs."""

import gc

gc.set_threshold(1_000_000)  # a stage is mostly imports, and collecting among them takes seconds

from lmkiln.stage import watch_stage  # noqa: E402

watch_stage()  # before the stage's own imports, which may open files
