"""Compare a plan's arithmetic with plain fp32 PyTorch on the CPU, before it is trusted.

The subject is the real model with fewer layers, at the real micro-batch, so the kernels checked
are the ones that will train. Its weights are random, because zero projections would hide errors.
A user's own model is checked whole. A long pipeline is checked as several of its shortest factor.
"""

import zlib
from collections.abc import Mapping
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.distributed.dtensor import cut_of, local, rows_for, whole, whole_shape, with_cut
from lmkiln.distributed.layouts.limits import fewest_layers
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.kernels.loss import IGNORE
from lmkiln.kernels.masks import reference_kernel
from lmkiln.kernels.onednn import onednn_matmuls
from lmkiln.model.build import Model, build_model
from lmkiln.model.contract import disturb, is_random
from lmkiln.model.custom import CustomModel
from lmkiln.model.decoding import Decoder, Sampling, generate
from lmkiln.model.transformer import Execution
from lmkiln.training.custom_optimizer import CustomOptimizer
from lmkiln.training.optimizer import Optimizer, build_optimizer
from lmkiln.training.step import Trainer
from lmkiln.tuning.workload import Workload

# Of each tensor's relative error. Rounding stays under half of it, and a gradient 10% off is above.
TOLERANCE = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 6e-2, "fp8": 8.5e-2}
# The mixing scalars' gradients are long sums that nearly cancel, so rounding weighs more in them.
SCALARS, SCALAR_ALLOWANCE = "gradient of the mixing scalars", 2.5
PLAIN_PYTORCH = Execution(attention=reference_kernel)
# Of the largest gradient. Some are zero but for rounding, as that of a bias on attention's keys.
NEGLIGIBLE = 0.02
FEW = 8  # values in a weight, up to which it counts among those scalars
DECODED = 4  # tokens

Results = dict[str, Tensor]  # by the name of the operation


def checked_stages(plan: Plan) -> int:
    """Return the stages of the pipeline that stands for the plan's. Each needs its own layers."""
    stages = plan.pipeline_parallel
    return next((n for n in range(2, stages) if stages % n == 0), stages)


def reference_results(workload: Workload, stages: int = 1) -> Results:
    """Compute the results that every plan with that many `checked_stages` must reproduce."""
    model, tokens = _subject(workload, stages)
    results: Results = {}
    for key, row in enumerate(tokens):
        hidden = _forward(model, _inputs(model, row[None]), PLAIN_PYTORCH, torch.tensor([key]))[0]
        nats = F.cross_entropy(model.logits(hidden), row[1:], reduction="sum")
        loss = nats / tokens[:, 1:].numel()
        loss.backward()
        results["loss"] = results.get("loss", 0) + loss.detach()
    results |= {"forward pass": hidden.detach(), **_gradients(model)}

    with torch.no_grad():
        ids = _prompt(tokens)
        results["decoding"] = model.logits(model(torch.tensor([ids]), PLAIN_PYTORCH)[0, -1])
    settings, plugin = workload.settings(), workload.optimizer_plugin
    optimizer = build_optimizer(model, settings, plugin, torch.float32, Rank(model.device))
    return results | _updates(model, optimizer)


def reference_bytes(workload: Workload) -> int:
    """Predict the host memory that `reference_results` takes for attention scores and logits."""
    shape = workload.shape
    scores = (_layers(workload) + 2) * shape.heads * shape.context**2  # those kept, and two at work
    scores *= not shape.is_custom  # its attention is its own
    return 4 * (scores + 3 * shape.context * shape.vocab_size)


def verify(workload: Workload, plan: Plan, rank: Rank, reference: Mapping[str, Tensor]) -> float:
    """Return the plan's largest relative error.

    Past the tolerance, a `Failure` names the operation.
    """
    errors, results = {}, _results(workload, plan, rank)
    reference = _with_scalars({name: reference[name] for name in results})
    gradients = (tensor for name, tensor in reference.items() if name.startswith("gradient"))
    floor = NEGLIGIBLE * max(float(x.norm()) for x in gradients) * workload.shape.is_custom
    for name, result in _with_scalars(results).items():
        size = max(float(reference[name].norm()), floor * name.startswith("gradient"), 1e-30)
        error = float((result.float() - reference[name]).norm()) / size
        errors[name] = error / (SCALAR_ALLOWANCE if name == SCALARS else 1)
        # They come in the order of computation, so the first to fail is the cause.
        if not errors[name] <= TOLERANCE[plan.precision]:
            raise Failure("wrong", f"the {name} is {error:.1%} off the CPU's")
    return max(errors.values())


def _results(workload: Workload, plan: Plan, rank: Rank) -> Results:
    """Compute the results, of which a stage has those of its own weights."""
    plan = plan.but(pipeline_parallel=checked_stages(plan))
    model, tokens = _subject(workload, plan.pipeline_parallel)
    decoded = _decode(model.to(rank.device), _prompt(tokens))  # while the model is whole
    shares = rank.world_size // (plan.tensor_parallel * plan.pipeline_parallel)
    scored = tokens[:, 1:].numel() * shares  # each adds the same gradient
    settings = workload.settings().model_copy(update={"batch_tokens": scored})
    trainer = FixedTrainer(model, settings, plan, rank, optimizer_plugin=workload.optimizer_plugin)
    # The reference's two sequences go first and last; those between are computed but not scored.
    size, generator = (max(2, plan.micro_batch), tokens.size(1)), torch.Generator().manual_seed(2)
    batch = torch.randint(model.shape.vocab_size, size, generator=generator)
    batch[[0, -1]] = tokens
    inputs, targets = _inputs(model, batch).to(rank.device), batch[:, 1:].clone().to(rank.device)
    targets[1:-1] = IGNORE
    keys = torch.arange(len(batch), device=rank.device).clamp(max=1)  # of dropout's masks

    results: Results = {}
    if not trainer.pipeline:
        with trainer.computing():  # contiguous, as a step makes it, so that it is compiled once
            last = inputs[-plan.micro_batch :].contiguous()
            hidden = _forward(model, last, trainer.execution, keys[-len(last) :])
            results["forward pass"] = hidden[-1].detach().cpu()
            del hidden
    loss, _ = trainer.backward(inputs, targets, keys)
    results |= {"loss": torch.tensor(loss), **_gradients(model), "decoding": decoded}
    if workload.optimizer_plugin and not plan.shard:  # then the plan has no part in its step
        return results
    with onednn_matmuls(plan.matmul == "onednn"):
        return results | _updates(model, trainer.optimizer)


def _inputs(model: Model, tokens: Tensor) -> Tensor:
    """Return the rows without their last targets. A packed row gets a second conversation."""
    inputs = tokens[:, :-1].clone()
    if model.shape.packed:
        inputs[:, inputs.size(1) // 2].bitwise_not_()
    return inputs


def _forward(model: Model, inputs: Tensor, execution: Execution, dropout_keys: Tensor) -> Tensor:
    keywords = {"dropout_keys": dropout_keys} if model.shape.dropout else {}
    hidden: Tensor = model(inputs, execution, **keywords)
    return hidden


class FixedTrainer(Trainer):
    """A trial must fail on its plan, where a run would change the plan and go on."""

    def on_out_of_memory(self) -> None:
        raise Failure("out of memory", "the allocator refused")


def _layers(workload: Workload) -> int:
    """Return the fewest layers that use every skip, and every kind of block."""
    architecture = workload.shape.architecture
    return 3 if architecture.skips else 1 + architecture.convolutions


def _subject(workload: Workload, stages: int = 1) -> tuple[Model, Tensor]:
    shape = workload.shape
    if not shape.is_custom:
        layers = max(_layers(workload), fewest_layers(shape, stages))
        shape = shape.model_copy(update={"layers": layers, "convolution_layers": None})
    generator, model = torch.Generator().manual_seed(0), build_model(shape)
    if isinstance(model, CustomModel):
        disturb(model)
        model.train(not is_random(model))  # no two devices draw the same dropout masks
    else:
        for weight in model.parameters():
            scale = weight.size(-1) ** -0.5 if weight.ndim == 2 else 0.1
            weight.data.add_(torch.randn(weight.shape, generator=generator), alpha=scale)
    size = (2, model.shape.context + 1)
    tokens = torch.randint(model.shape.vocab_size, size, generator=generator)
    if model.shape.end_of_text is not None:
        tokens[:, model.shape.context // 3] = model.shape.end_of_text
    return model, tokens


def _gradients(model: Model) -> Results:
    return {
        f"gradient of {name}": whole(_gradient(weight)).to("cpu", copy=True)
        for name, weight in reversed(model.trained_weights().items())
    }


def _with_scalars(results: Results) -> Results:
    """Make one vector of the scalars' gradients, since one alone may be near zero."""
    few = [name for name, x in results.items() if name.startswith("gradient") and x.numel() <= FEW]
    joined: Results = {}
    for name, result in results.items():
        if name == "decoding" and few:
            joined[SCALARS] = torch.cat([results[scalar].flatten() for scalar in few])
        if name not in few:
            joined[name] = result
    return joined


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:  # a user's model may leave a weight unused
        weight.grad = torch.zeros_like(weight)
    return with_cut(weight.grad, cut_of(weight))


def _prompt(tokens: Tensor) -> list[int]:
    return tokens[0, :-1][: 2 * DECODED].tolist()


def _decode(model: Model, ids: list[int]) -> Tensor:
    """Decode through the cache, check that sampling takes the likeliest, and return the logits."""
    decoder, split = Decoder(model), max(1, len(ids) - DECODED)
    logits = decoder.feed(ids[:split])
    for token in ids[split:]:
        logits = decoder.feed([token])
    (drawn,) = islice(generate(model, ids, Sampling(top_k=1)), 1)
    if logits[drawn] < logits.max() - 1e-2:
        raise Failure("wrong", f"sampling drew id {drawn}, not the likeliest, {logits.argmax()}")
    return logits


@torch.no_grad()
def _updates(model: Model, optimizer: Optimizer | CustomOptimizer) -> Results:
    """Compute the optimizer's update for a given gradient, as in the middle of a run.

    Adam's very first step is the gradient's sign, in which a rounding near zero is a whole step.
    """
    for name, tensor in optimizer.state().items():
        if name.endswith((".exp_avg_sq", ".step")):
            local(tensor).fill_(1000 if name.endswith(".step") else 1)
    before = {}
    for name, weight in (trained := model.trained_weights()).items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(whole_shape(weight), generator=generator)
        local(_gradient(weight)).copy_(rows_for(weight, values))
        before[name] = whole(weight).to("cpu", copy=True)
    torch.manual_seed(0)
    optimizer.step(10.0)  # large beside the rounding of the weights themselves
    optimizer.state()  # it raises if no checkpoint could hold a user's optimizer
    return {f"update of {name}": whole(w).cpu() - before[name] for name, w in trained.items()}
