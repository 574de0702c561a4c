"""What the launcher tells the ranks, and the files through which they talk."""

from pathlib import Path
from typing import Any

from lmkiln.checkpoint.folder import CheckpointConfig
from lmkiln.config import Config
from lmkiln.data.shards.format import stored_lengths
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.distributed.nodes import Nodes
from lmkiln.hardware.machine import Link
from lmkiln.hardware.plan import Plan
from lmkiln.model.config import ModelConfig
from lmkiln.model.shape import Shape, base_shape
from lmkiln.plugins.plugin import Plugin
from lmkiln.training.config import TrainSettings
from lmkiln.training.post_config import DpoConfig, GrpoConfig


class PostJob(Config):
    """Post-training: on conversations, unless it has a `dpo` or a `grpo`."""

    previous: str  # the folder of the model that it starts from
    new_tokens: bool  # whether the model has yet to learn its template's tokens
    counts: dict[str, int] = {}  # of the records, for the metrics
    dpo: DpoConfig | None = None
    grpo: GrpoConfig | None = None

    def shape(self, shape: Shape) -> Shape:
        is_ragged = bool(self.dpo or self.grpo)
        return shape.for_conversations(self.new_tokens, ragged=is_ragged, paired=bool(self.dpo))


class MultiNodePlan(Config):
    """A layout of a run over all its nodes, with the predicted cost of a step."""

    plan: Plan  # with this node's processes
    seconds: float  # without the traffic between the nodes
    bytes_sent: float  # between the nodes, by the busiest rank
    messages: float

    def step_seconds(self, link: Link) -> float:
        return self.seconds + link.seconds(self.bytes_sent, self.messages)

    def cost(self, link: Link) -> float:
        return self.plan.penalised(self.step_seconds(link))


class Job(Config):
    model: ModelConfig
    train: TrainSettings
    mix: dict[str, tuple[float, float]] = {}  # each source's weight, and that during the decay
    post: PostJob | None = None
    plan: Plan
    spreads: list[MultiNodePlan] = []  # with several nodes: one of them replaces the plan
    machine: str  # its name, for the record
    matmul_ceiling: float  # measured FLOP/s of the plan's devices; 0 if unknown
    record: dict[str, Any] = {}  # kept with the plan: its trials, and the libraries' versions
    plugins: dict[str, Plugin] = {}  # the user's code, by FILE.py:NAME
    checkpoint: CheckpointConfig = CheckpointConfig()
    nodes: Nodes = Nodes()
    teacher: str | None = None  # its folder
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

    def shape(self, tokenizer: Tokenizer) -> Shape:
        base = base_shape(Path(self.base))
        shape = self.model.shape(tokenizer.vocab_size, tokenizer.end_of_text, base, self.plugins)
        return self.post.shape(shape) if self.post else shape


def fitted_settings(job: Job) -> TrainSettings:
    """Return the job's settings, with a length in epochs turned into tokens."""
    if job.train.epochs == job.train.max_epochs == "none" and not job.train.lineage:
        return job.train.model_copy(update={"tokens": job.train.steps * job.train.batch_tokens})
    return job.train.fitted(stored_lengths(Path(job.train_shards)), job.model.context)


class Control:
    """The files of one attempt. Files are used because a signal can be missed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = folder / "job.json"
        self.stop = folder / "stop"  # save, and end
        self.heartbeat = folder / "heartbeat"  # touched as work gets done
        self.stepping = folder / "stepping"  # from here on, a kill would lose work
        self.stopped = folder / "stopped"  # the ranks ended early, on request; holds what to say
        self.refusal = folder / "refusal"  # holds an error that a restart would only repeat
        self.out_of_memory = folder / "out-of-memory"  # restart on a plan that needs less
