"""What the launcher tells the ranks."""

from typing import Any

from lmkiln.checkpoint.config import CheckpointConfig
from lmkiln.config import Config
from lmkiln.distributed.nodes import Nodes
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainSettings


class ChatJob(Config):
    """Tuning on conversations. The job's shards are then packed rows."""

    new_tokens: bool  # whether the model has yet to learn its template's tokens
    counts: dict[str, int]  # of the conversations, for the metrics

    def shape(self, shape: Shape) -> Shape:
        if shape.is_custom:
            return shape
        tables = bool(shape.lora_rank) and self.new_tokens  # adapters cannot learn a token
        return shape.model_copy(update={"packed": True, "tuned_tables": tables or None})


class Spread(Config):
    """A way to lay a run out over all its nodes, and what a step of it is predicted to take."""

    plan: Plan  # with this node's processes
    seconds: float  # but for the link between the nodes
    bytes_sent: float  # over that link, by the busiest rank
    messages: float


class Job(Config):
    model: ModelConfig
    train: TrainSettings
    mix: dict[str, tuple[float, float]] = {}  # each source's weight, and that during the decay
    chat: ChatJob | None = None
    plan: Plan
    spreads: list[Spread] = []  # with several nodes: one of them replaces the plan
    machine: str  # its name, for the record
    matmul_ceiling: float  # measured FLOP/s of the plan's devices; 0 if unknown
    record: dict[str, Any] = {}  # kept with the plan: its trials, and the libraries' versions
    plugins: dict[str, Plugin] = {}  # the user's model and optimizer, by FILE.py:NAME
    checkpoint: CheckpointConfig = CheckpointConfig()
    nodes: Nodes = Nodes()
    run_folder: str  # holds the checkpoints
    # Folders: the first four are read, and the last two written.
    base: str  # the model of `model.init`
    tokenizer: str
    train_shards: str
    val_shards: str
    model_out: str
    train_out: str

    @property
    def is_one_rank(self) -> bool:
        return self.nodes.count == self.plan.processes == 1
