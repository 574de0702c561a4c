"""The `hardware` section of params.yaml, and the plan by which this machine computes a recipe."""

from typing import Literal, Self

from lmkiln.config import Auto, Config, Count, NonNegative, Positive

DeviceType = Literal["cuda", "mps", "cpu"]  # to torch, a ROCm GPU is "cuda" too
Precision = Literal["fp8", "bf16", "fp16", "tf32", "fp32"]  # with fp8, all but matmuls is bf16
Attention = Literal["flash", "cudnn", "efficient", "varlen", "flex", "flex-small", "strips", "math"]
LossKernel = Literal["triton", "torch"]
BlockKernel = Literal["triton-mlp", "triton", "torch"]  # for what surrounds attention
MatmulLibrary = Literal["default", "onednn"]  # for a CPU's fp32 matmuls
PREFERENCE = 1.1  # another layout must be predicted this much faster than data parallelism


class HardwareConfig(Config):
    """Each key is measured when it is `auto`, or else pinned."""

    device: Auto | DeviceType = "auto"
    processes: Auto | Count = "auto"
    micro_batch: Auto | Count = "auto"
    precision: Auto | Precision = "auto"
    attention: Auto | Attention = "auto"
    loss: Auto | LossKernel = "auto"
    block: Auto | BlockKernel = "auto"
    matmul: Auto | MatmulLibrary = "auto"
    compile: Auto | bool = "auto"
    graphs: Auto | bool = "auto"
    recompute: Auto | bool = "auto"
    shard: Auto | bool = "auto"
    tensor_parallel: Auto | Count = "auto"
    pipeline_parallel: Auto | Count = "auto"
    memory_gb: Auto | Positive = "auto"
    tune_seconds: Auto | NonNegative = "auto"

    @property
    def pinned_layout(self) -> tuple[int, int]:
        """The ranks that must split each layer, and the stages that there must be."""
        tensor, pipeline = self.tensor_parallel, self.pipeline_parallel
        return 1 if tensor == "auto" else tensor, 1 if pipeline == "auto" else pipeline


class Plan(Config):
    """No field changes the mathematics."""

    device: DeviceType = "cpu"
    processes: int = 1
    micro_batch: int = 1  # sequences
    precision: Precision = "fp32"
    attention: Attention | Literal["own"] = "math"  # a user's model brings its own
    loss: LossKernel = "torch"
    block: BlockKernel = "torch"
    matmul: MatmulLibrary = "default"
    compile: bool = False
    graphs: bool = False  # the step is captured as CUDA graphs, and replayed
    recompute: bool = False
    shard: bool = False  # FSDP2, in place of a whole model on each rank
    reduce_once: bool = False  # sharded: weights and gradients are whole during a step
    tensor_parallel: int = 1  # ranks that split each layer
    pipeline_parallel: int = 1  # stages, each with some of the layers
    memory_limit: int | None = None  # bytes of tensors in one process, if the user set a bound
    peer_to_peer: bool = True

    @property
    def data_parallel(self) -> int:
        """The number of shares that a step's sequences are divided into, on one machine."""
        return self.processes // (self.tensor_parallel * self.pipeline_parallel)

    @property
    def splits_layers(self) -> bool:
        """Whether it takes several ranks to compute one sequence."""
        return self.tensor_parallel * self.pipeline_parallel > 1

    @property
    def divides_model(self) -> bool:
        return self.shard or self.splits_layers

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether a short micro-batch is padded, as it would be compiled or captured anew."""
        return self.compile or self.graphs

    @property
    def layout(self) -> str:
        """Name how the model is divided, whatever the number of ranks that share the data."""
        axes = {
            f"{self.pipeline_parallel} pipeline stages": self.pipeline_parallel > 1,
            f"{self.tensor_parallel}-way tensor parallel": self.tensor_parallel > 1,
            "FSDP2" + " reducing once a step" * self.reduce_once: self.shard,
        }
        return " + ".join(name for name, used in axes.items() if used) or "data parallel"

    def penalised(self, seconds: float) -> float:
        """Return predicted seconds, with the penalty of a layout that divides the model."""
        return seconds * (PREFERENCE if self.divides_model else 1)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def with_less_memory(self) -> Self | None:
        """Return the next plan to try when this one runs out of memory, if there is one."""
        if self.micro_batch > 1:
            return self.but(micro_batch=-(-self.micro_batch // 2))
        if self.reduce_once:
            return self.but(reduce_once=False)
        if not self.recompute:
            return self.but(recompute=True)
        return self.but(graphs=False) if self.graphs else None

    def __str__(self) -> str:
        switches = {
            f"{self.block} blocks": self.block != "torch",
            "oneDNN matmuls": self.matmul == "onednn",
            "compiled": self.compile,
            "replayed": self.graphs,
            "recomputing": self.recompute,
            self.layout: self.divides_model,
        }
        work = f"{self.processes} x {self.device}, micro-batch {self.micro_batch}, {self.precision}"
        kernels = f"{self.attention} attention, {self.loss} loss"
        return ", ".join([work, kernels, *(word for word, on in switches.items() if on)])
