"""Compare a plan's arithmetic with plain fp32 PyTorch on the CPU, before it is trusted.

A model with fewer layers runs at the real micro-batch, so the kernels that are checked are those
that will train. A long pipeline is checked as several short ones.
"""

import gc
import zlib
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.distributed.layouts.limits import fewest_layers
from lmkiln.distributed.ranks import ONE_RANK, Rank
from lmkiln.distributed.tensors import (
    gradient_of,
    local,
    rows_for,
    whole,
    whole_shape,
)
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan, Precision
from lmkiln.inference.sampling import Filters, draw
from lmkiln.kernels.attention import reference_kernel
from lmkiln.kernels.loss import IGNORE
from lmkiln.kernels.matmuls import onednn_matmuls
from lmkiln.kernels.weights import gradient_holder, used_rows
from lmkiln.model.cache import decoded_logits
from lmkiln.model.contract import small_random_model
from lmkiln.model.protocol import PLAIN, Execution, Model
from lmkiln.model.scorer import Pass
from lmkiln.optim.adamw import REFRESH_STEPS
from lmkiln.training.optimizer import CustomOptimizer, Optimizer, build_optimizer
from lmkiln.training.sampled_softmax import SampledSoftmax
from lmkiln.training.step import Trainer
from lmkiln.tuning.workload import Workload

Results = dict[str, Tensor]  # by name, in the order in which they are computed

# Rounding stays well under each. A gradient that is 10% off is above all but FP8's.
TOLERANCE = {"fp32": 2e-3, "tf32": 3e-2, "fp16": 3e-2, "bf16": 6e-2, "fp8": 0.4}
# The mixing scalars' gradients are long sums that nearly cancel, so rounding weighs more in them.
SCALARS, SCALAR_ALLOWANCE = "gradient of the mixing scalars", 2.5
FEW = 8  # values in a weight, up to which it counts among those scalars
PLAIN_PYTORCH = Execution(attention=reference_kernel)
NEGLIGIBLE = 0.02  # of the largest gradient, for a model in which some are only rounding
DECODED = 4  # tokens


def largest_error(
    results: Results,
    reference: Mapping[str, Tensor],
    precision: Precision,
    *,
    negligible: float = 0.0,
    whose: str = "the CPU's",
) -> float:
    """Return the largest error, or raise a `Failure` that names the first past the tolerance.

    A gradient is measured against at least the `negligible` share of the largest one.
    """
    errors, wanted = [], _with_scalars({name: reference[name] for name in results})
    gradients = (float(x.norm()) for name, x in wanted.items() if name.startswith("gradient"))
    floor = negligible * max(gradients, default=0)
    for name, result in _with_scalars(results).items():
        size = max(float(wanted[name].norm()), floor * name.startswith("gradient"), 1e-30)
        error = float((result.float() - wanted[name]).norm()) / size
        errors.append(error / (SCALAR_ALLOWANCE if name == SCALARS else 1))
        if not errors[-1] <= TOLERANCE[precision]:
            raise Failure("wrong", f"the {name} is {error:.1%} off {whose}")
    return max(errors)


def _with_scalars(results: Results) -> Results:
    """Make one vector of the scalars' gradients, since one alone may be near zero."""
    few = [name for name, x in results.items() if name.startswith("gradient") and x.numel() <= FEW]
    joined: Results = {}
    for name, result in results.items():
        if name not in few:
            joined[name] = result
        elif name == few[-1]:
            joined[SCALARS] = torch.cat([results[scalar].flatten() for scalar in few])
    return joined


def checked_stages(plan: Plan) -> int:
    """Return the stages of the shorter pipeline that is checked in place of the plan's."""
    stages = plan.pipeline_parallel
    return next((n for n in range(2, stages) if stages % n == 0), stages)


def reference_results(workload: Workload, stages: int = 1) -> Results:
    """Compute the results that every plan with that many `checked_stages` must reproduce."""
    model, tokens = small_random_model(workload.shape, fewest_layers(workload.shape, stages))
    settings, plugin = workload.settings(), workload.optimizer_plugin

    def backward(nats: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, float]:
        total = 0.0
        for key, row in enumerate(tokens):
            hidden = model(inputs_of(model, row[None]), PLAIN_PYTORCH, torch.tensor([key]))
            (loss := nats(hidden, row[None, 1:]) / tokens[:, 1:].numel()).backward()
            total += loss.item()
        return hidden[0].detach(), total

    results: Results = {}
    if count := settings.candidates(model.shape):
        sampled = SampledSoftmax(model.shape.vocab_size, count, settings.seed, tokens.device)
        sampled.draw(0, tokens[:, 1:], ONE_RANK)
        results |= _sampled(model, backward(lambda x, y: sampled(model, Pass(y, y, x), PLAIN))[1])
        model.network.zero_grad()
    hidden, loss = backward(lambda x, y: F.cross_entropy(model.logits(x[0]), y[0], reduction="sum"))
    results |= {"loss": torch.tensor(loss), "forward pass": hidden, **_gradients(model)}

    with torch.no_grad():
        ids = _prompt(tokens)
        results["decoding"] = model.logits(model(torch.tensor([ids]), PLAIN_PYTORCH)[0, -1])
    optimizer = build_optimizer(model, settings, plugin, "fp32", ONE_RANK)
    return results | _updates(model, optimizer)


def reference_bytes(workload: Workload) -> int:
    """Predict the host memory that `reference_results` takes for attention scores and logits."""
    shape = workload.shape
    layers = shape.representative_layers + 2  # those whose scores are kept, and two at work
    scores = layers * shape.heads * shape.context**2 * shape.traits.takes_masks
    return 4 * (scores + 3 * shape.context * shape.vocab_size)


def verify(workload: Workload, plan: Plan, rank: Rank, reference: Mapping[str, Tensor]) -> float:
    """Return the plan's largest relative error.

    Past the tolerance, a `Failure` names the operation.
    """
    if plan.precision == "fp8":  # whose rounding would hide any other fault
        verify(workload, plan.but(precision="bf16", graphs=False), rank, reference)
    negligible = NEGLIGIBLE * workload.shape.traits.has_zero_gradients
    compare = partial(largest_error, precision=plan.precision, negligible=negligible)
    error = compare(_results(workload, plan.but(graphs=False), rank), reference)
    if plan.graphs:
        plain, replayed = (_steps(workload, plan.but(graphs=on), rank) for on in (False, True))
        compare(replayed, plain, whose="the plain step's, when replayed")
    return error


def _steps(workload: Workload, plan: Plan, rank: Rank) -> Results:
    """Take steps that vary all that a run varies, until every graph has been replayed.

    The updates get random gradients, since they would magnify the rounding of real ones.
    """
    gc.collect()  # the trainer before
    model, _ = small_random_model(workload.shape)
    settings, shape, device = workload.settings(), model.shape, rank.device
    trainer = FixedTrainer(model, settings, plan, rank, optimizer_plugin=workload.optimizer_plugin)
    weights = model.trained_weights()
    before = {name: weight.detach().cpu().clone() for name, weight in weights.items()}
    generator, losses = torch.Generator(device).manual_seed(3), []
    steps = 4 + (0 if workload.optimizer_plugin else 2 * REFRESH_STEPS)  # a third whitening
    for step in range(steps):
        if step < 2 or step >= steps - 2:
            model.set_step(step + 1, 4 * steps)
            size = (plan.micro_batch, shape.context + 1)
            tokens = torch.randint(shape.vocab_size, size, generator=generator, device=device)
            batch, keys = (inputs_of(model, tokens), tokens[:, 1:]), tokens[:, 0]
            count, times = rank.world_size * tokens.numel(), 1 + step % 3
            trainer.draw_candidates(step, batch[1])
            loss, _ = trainer.backward(*batch, keys if shape.dropout else None, times * count)
            losses += [times * loss, trainer.score(*batch, count)]
        if step == steps - 1:
            changes = torch.tensor(losses, dtype=torch.float64).diff().float()  # all are near
            results = {**_gradients(model), "change in the loss": changes}
        for weight in weights.values():
            gradient_of(gradient_holder(weight)).normal_(generator=generator)
        trainer.update(2.0 + step % 2, lr_factor=0.02 * (1 + step % 3))
    return results | {f"update of {n}": w.detach().cpu() - before[n] for n, w in weights.items()}


def _results(workload: Workload, plan: Plan, rank: Rank) -> Results:
    """Compute the results with a plan. A pipeline stage has only those of its own weights."""
    plan = plan.but(pipeline_parallel=checked_stages(plan))
    layers = fewest_layers(workload.shape, plan.pipeline_parallel)
    model, tokens = small_random_model(workload.shape, layers)
    decoded = _decode(model.to(rank.device), _prompt(tokens))  # while the model is whole
    shares = rank.world_size // (plan.tensor_parallel * plan.pipeline_parallel)
    scored = tokens[:, 1:].numel() * shares  # each adds the same gradient
    # The reference's two sequences go first and last; those between are computed but not scored.
    size, generator = (max(2, plan.micro_batch), tokens.size(1)), torch.Generator().manual_seed(2)
    settings = workload.settings().model_copy(update={"batch_tokens": size[0] * size[1]})
    trainer = FixedTrainer(model, settings, plan, rank, optimizer_plugin=workload.optimizer_plugin)
    batch = torch.randint(model.shape.vocab_size, size, generator=generator)
    batch[[0, -1]] = tokens
    inputs, targets = inputs_of(model, batch).to(rank.device), batch[:, 1:].clone().to(rank.device)
    targets[1:-1] = IGNORE
    keys = torch.arange(len(batch), device=rank.device).clamp(max=1)  # of dropout's masks

    results: Results = {}
    if not trainer.pipeline:
        with trainer.computing():  # contiguous, as a step makes it, so that it is compiled once
            last = inputs[-plan.micro_batch :].contiguous()
            hidden = model(last, trainer.execution, keys[-len(last) :])
            results["forward pass"] = hidden[-1].detach().cpu()
            del hidden
    if trainer.sampled:
        trainer.sampled.draw(0, targets, ONE_RANK)  # every rank has the same targets
        results |= _sampled(model, trainer.backward(inputs, targets, keys, scored)[0])
        trainer.sampled.is_on = False
    loss, _ = trainer.backward(inputs, targets, keys, scored)
    results |= {"loss": torch.tensor(loss), **_gradients(model), "decoding": decoded}
    if workload.optimizer_plugin and not plan.shard:  # then the plan has no part in its step
        return results
    with onednn_matmuls(plan.matmul == "onednn"):
        return results | _updates(model, trainer.optimizer)


class FixedTrainer(Trainer):
    """A trial must fail on its plan, where a run would change the plan and go on."""

    def on_out_of_memory(self) -> None:
        raise Failure("out of memory", "the allocator refused")

    def on_refused_graphs(self, reason: str) -> None:
        raise Failure("failed", f"the step cannot be replayed: {reason}")


def _gradients(model: Model) -> Results:
    return {
        f"gradient of {name}": _whole_gradient(weight)
        for name, weight in reversed(model.trained_weights().items())
    }


def _whole_gradient(weight: Tensor) -> Tensor:
    grad = whole(gradient_of(gradient_holder(weight))).to("cpu", copy=True)
    used = used_rows(weight)
    return grad.new_zeros(weight.shape).index_copy_(0, used.rows.cpu(), grad) if used else grad


def _sampled(model: Model, loss: float) -> Results:
    """Return what a pass with a sampled softmax gave: its loss, and the tables' gradients."""
    weights, roles = model.trained_weights(), model.roles()
    tables = {n: w for n, w in weights.items() if roles[n].kind in ("embedding", "head")}
    found = {f"gradient of {n}, when sampled": _whole_gradient(w) for n, w in tables.items()}
    return {"sampled loss": torch.tensor(loss)} | found


def _prompt(tokens: Tensor) -> list[int]:
    return tokens[0, :-1][: 2 * DECODED].tolist()


def _decode(model: Model, ids: list[int]) -> Tensor:
    """Decode through the cache, check that sampling takes the likeliest, and return the logits."""
    logits = decoded_logits(model, ids, DECODED)
    one = torch.ones(1, device=logits.device)
    drawn, logits = (
        int(draw(logits[None], Filters(one, one, one.long(), one.long()), 1)),
        logits.cpu(),
    )
    if logits[drawn] < logits.max() - 1e-2:
        raise Failure("wrong", f"sampling drew id {drawn}, not the likeliest, {logits.argmax()}")
    return logits


@torch.no_grad()
def _updates(model: Model, optimizer: Optimizer | CustomOptimizer) -> Results:
    """Compute the optimizer's update for a fixed gradient, as in the middle of a run.

    Adam's first step is the gradient's sign, which would turn rounding near zero into a whole step.
    """
    for name, tensor in optimizer.state().items():
        if name.endswith((".exp_avg_sq", ".step")):
            local(tensor).fill_(1000 if name.endswith(".step") else 1)
    before = {}
    for name, weight in (trained := model.trained_weights()).items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(whole_shape(weight), generator=generator)
        if model.roles()[name].row_wise:  # only the rows that were used can have a gradient
            values *= _whole_gradient(weight).any(1, keepdim=True)
        own = values[used.rows.cpu()] if (used := used_rows(weight)) else rows_for(weight, values)
        local(gradient_of(gradient_holder(weight))).copy_(own)
        before[name] = whole(weight).to("cpu", copy=True)
    torch.manual_seed(0)
    optimizer.step(10.0)  # large beside the rounding of the weights themselves
    optimizer.state()  # it raises if no checkpoint could hold a user's optimizer
    return {f"update of {name}": whole(w).cpu() - before[name] for name, w in trained.items()}


def inputs_of(model: Model, tokens: Tensor) -> Tensor:
    """Return the rows without their last targets. A packed row gets a second conversation."""
    inputs = tokens[:, :-1].clone()
    if model.shape.packed:
        inputs[:, inputs.size(1) // 2].bitwise_not_()
    return inputs
