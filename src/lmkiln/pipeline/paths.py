"""Where things are in a workspace, relative to its root. dvc.yaml names the same paths."""

from pathlib import Path

PARAMS = Path("params.yaml")
GRAPH = Path("dvc.yaml")
LOCK = Path("dvc.lock")
PRESETS = Path("presets")

ARTIFACTS = Path("artifacts")
RECIPES = ARTIFACTS / "recipe"
TEXT = ARTIFACTS / "text"
BASE = ARTIFACTS / "base"
TOKENIZER = ARTIFACTS / "tokenizer"
TRAIN_SHARDS = ARTIFACTS / "shards/train"
VAL_SHARDS = ARTIFACTS / "shards/val"
PROBE = ARTIFACTS / "probe.json"
WORKLOAD = ARTIFACTS / "workload.json"
PLAN = ARTIFACTS / "plan.json"
MODEL = ARTIFACTS / "model"
TRAIN = ARTIFACTS / "train"
EVAL_METRICS = ARTIFACTS / "eval/metrics.json"
SAMPLES = ARTIFACTS / "samples.json"
TASKS = ARTIFACTS / "tasks.json"
EXPORT = ARTIFACTS / "export"
REPORT = ARTIFACTS / "report.html"

STATE = Path(".lmkiln")  # local, and ignored by git
CHECKPOINTS = STATE / "checkpoints"
RESULTS = STATE / "results"
DOWNLOADS = STATE / "downloads"
SOURCES = STATE / "sources"
PAST_RECIPES = STATE / "recipes"
PLANNED = STATE / "planned.json"  # the trials of `lmkiln plan`, which the next tune takes over
SCRATCH = STATE / "scratch"
LOGS = STATE / "logs"
