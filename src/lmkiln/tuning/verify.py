"""Compare a plan's arithmetic with plain fp32 PyTorch on the CPU, before it is trusted.

The subject runs at the real micro-batch, so the kernels checked are the ones that will train.
A long pipeline is checked as several of its shortest factor.
"""

import gc
import zlib
from collections.abc import Mapping
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from lmkiln.distributed.dtensor import cut_of, local, rows_for, whole, whole_shape, with_cut
from lmkiln.distributed.ranks import Rank
from lmkiln.hardware.isolation import Failure
from lmkiln.hardware.plan import Plan
from lmkiln.inference.decoding import Decoder, Sampling, generate
from lmkiln.kernels.loss import IGNORE
from lmkiln.kernels.onednn import onednn_matmuls
from lmkiln.model.build import Model
from lmkiln.model.transformer import Execution
from lmkiln.optim.whitened import REFRESH_STEPS
from lmkiln.training.custom_optimizer import CustomOptimizer
from lmkiln.training.optimizer import Optimizer, build_optimizer
from lmkiln.training.step import Trainer
from lmkiln.tuning.comparison import Results, largest_error
from lmkiln.tuning.operations import PLAIN_PYTORCH
from lmkiln.tuning.subject import inputs_of, subject_layers, subject_of
from lmkiln.tuning.workload import Workload

# Of the largest gradient. Some are zero but for rounding, as that of a bias on attention's keys.
NEGLIGIBLE = 0.02
DECODED = 4  # tokens


def checked_stages(plan: Plan) -> int:
    """Return the stages of the pipeline that stands for the plan's. Each needs its own layers."""
    stages = plan.pipeline_parallel
    return next((n for n in range(2, stages) if stages % n == 0), stages)


def reference_results(workload: Workload, stages: int = 1) -> Results:
    """Compute the results that every plan with that many `checked_stages` must reproduce."""
    model, tokens = subject_of(workload.shape, stages)
    results: Results = {}
    for key, row in enumerate(tokens):
        hidden = _forward(model, inputs_of(model, row[None]), PLAIN_PYTORCH, torch.tensor([key]))[0]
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
    scores = (
        (subject_layers(shape) + 2) * shape.heads * shape.context**2
    )  # those kept, and two at work
    scores *= not shape.is_custom  # its attention is its own
    return 4 * (scores + 3 * shape.context * shape.vocab_size)


def verify(workload: Workload, plan: Plan, rank: Rank, reference: Mapping[str, Tensor]) -> float:
    """Return the plan's largest relative error.

    Past the tolerance, a `Failure` names the operation.
    """
    if plan.precision == "fp8":  # whose rounding would hide any other fault
        verify(workload, plan.but(precision="bf16", graphs=False), rank, reference)
    negligible = NEGLIGIBLE * workload.shape.is_custom
    compare = partial(largest_error, precision=plan.precision, negligible=negligible)
    error = compare(_results(workload, plan.but(graphs=False), rank), reference)
    if plan.graphs:
        plain, replayed = (_steps(workload, plan.but(graphs=on), rank) for on in (False, True))
        compare(replayed, plain, whose="the plain step's, when replayed")
    return error


def _steps(workload: Workload, plan: Plan, rank: Rank) -> Results:
    """Take steps in which all that may change does, until every graph has been replayed.

    The updates get gradients that are drawn, since they would magnify the rounding of real ones.
    """
    gc.collect()  # the trainer before
    model, _ = subject_of(workload.shape)
    settings, shape, device = workload.settings(), model.shape, rank.device
    trainer = FixedTrainer(model, settings, plan, rank, optimizer_plugin=workload.optimizer_plugin)
    before = {
        name: weight.detach().cpu().clone() for name, weight in model.trained_weights().items()
    }
    generator, losses = torch.Generator(device).manual_seed(3), []
    steps = 4 + (0 if workload.optimizer_plugin else 2 * REFRESH_STEPS)  # a third whitening
    for step in range(steps):
        if step < 2 or step >= steps - 2:
            model.set_step(step + 1, 4 * steps)
            size = (plan.micro_batch, shape.context + 1)
            tokens = torch.randint(shape.vocab_size, size, generator=generator, device=device)
            batch, keys = (inputs_of(model, tokens), tokens[:, 1:]), tokens[:, 0]
            count, times = rank.world_size * tokens.numel(), 1 + step % 3
            loss, _ = trainer.backward(*batch, keys if shape.dropout else None, times * count)
            losses += [times * loss, trainer.score(*batch, count)]
        if step == steps - 1:
            changes = torch.tensor(losses, dtype=torch.float64).diff().float()  # all are near
            results = {**_gradients(model), "change in the loss": changes}
        for weight in model.trained_weights().values():
            _gradient(weight).normal_(generator=generator)
        trainer.update(2.0 + step % 2, lr_factor=0.02 * (1 + step % 3))
    weights = model.trained_weights().items()
    return results | {f"update of {name}": w.detach().cpu() - before[name] for name, w in weights}


def _results(workload: Workload, plan: Plan, rank: Rank) -> Results:
    """Compute the results, of which a stage has those of its own weights."""
    plan = plan.but(pipeline_parallel=checked_stages(plan))
    model, tokens = subject_of(workload.shape, plan.pipeline_parallel)
    decoded = _decode(model.to(rank.device), _prompt(tokens))  # while the model is whole
    shares = rank.world_size // (plan.tensor_parallel * plan.pipeline_parallel)
    scored = tokens[:, 1:].numel() * shares  # each adds the same gradient
    settings = workload.settings().model_copy(update={"batch_tokens": scored})
    trainer = FixedTrainer(model, settings, plan, rank, optimizer_plugin=workload.optimizer_plugin)
    # The reference's two sequences go first and last; those between are computed but not scored.
    size, generator = (max(2, plan.micro_batch), tokens.size(1)), torch.Generator().manual_seed(2)
    batch = torch.randint(model.shape.vocab_size, size, generator=generator)
    batch[[0, -1]] = tokens
    inputs, targets = inputs_of(model, batch).to(rank.device), batch[:, 1:].clone().to(rank.device)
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


def _forward(model: Model, inputs: Tensor, execution: Execution, dropout_keys: Tensor) -> Tensor:
    keywords = {"dropout_keys": dropout_keys} if model.shape.dropout else {}
    hidden: Tensor = model(inputs, execution, **keywords)
    return hidden


class FixedTrainer(Trainer):
    """A trial must fail on its plan, where a run would change the plan and go on."""

    def on_out_of_memory(self) -> None:
        raise Failure("out of memory", "the allocator refused")

    def on_refused_graphs(self, reason: str) -> None:
        raise Failure("failed", f"the step cannot be replayed: {reason}")


def _gradients(model: Model) -> Results:
    return {
        f"gradient of {name}": whole(_gradient(weight)).to("cpu", copy=True)
        for name, weight in reversed(model.trained_weights().items())
    }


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
