"""The `hardware` section of params.yaml. Each key is measured when it is `auto`, or else pinned."""

from typing import Literal

from lmkiln.config import Auto, Config, Count, NonNegative, Positive

DeviceType = Literal["cuda", "mps", "cpu"]  # to torch, a ROCm GPU is "cuda" too
Precision = Literal["fp8", "bf16", "fp16", "tf32", "fp32"]  # with fp8, all but matmuls is bf16
Attention = Literal["flash", "cudnn", "efficient", "varlen", "flex", "flex-small", "strips", "math"]
LossKernel = Literal["triton", "torch"]
BlockKernel = Literal["triton-mlp", "triton", "torch"]  # for what surrounds attention
MatmulLibrary = Literal["default", "onednn"]  # for a CPU's fp32 matmuls


class HardwareConfig(Config):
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
