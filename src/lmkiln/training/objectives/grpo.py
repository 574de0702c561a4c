"""Group relative policy optimization (Zhihong Shao and others, 2024, equation 3).

The model draws a group of replies to each prompt. A reply's advantage is its reward, less the
group's mean, over the group's deviation. Each batch of replies gets one update, so the ratio to the
policy that drew them is 1, and is never clipped. As in DAPO (Qiying Yu and others, 2025), there is
no KL term, and every token of a step counts equally. `val_loss` is the held-out reward, negated.
"""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lmkiln.data.shards.packed import drawn_items, pairs_of
from lmkiln.data.shards.ragged import laid_out
from lmkiln.data.tokenizer.template import ChatTemplate, Tokenized
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.files import digest
from lmkiln.inference.batch import Generation
from lmkiln.inference.config import Precision
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling
from lmkiln.kernels.loss import split_values, with_values
from lmkiln.model.custom import seeded
from lmkiln.model.protocol import Criterion, Execution, Model
from lmkiln.model.scorer import Pass
from lmkiln.training.history import Notes, StartRow
from lmkiln.training.job import Job
from lmkiln.training.post_config import GrpoConfig
from lmkiln.training.rewards import exact, own_reward
from lmkiln.training.step import Step, Trainer
from lmkiln.training.verdict import IMPROVED, FinishedRun

DECODED_IN: dict[str, Precision] = {"bf16": "bf16", "fp8": "bf16", "fp16": "fp16"}  # or in fp32
HELD_OUT_REPLIES = 128  # with fewer prompts than this, each gets several
COUNTED_TOKENS = 32  # for a held-out reply, which leaves 64 or more in the validation subset
COLLAPSED = 0.9  # the share of the held-out replies that are one text


class Rollout(NamedTuple):
    prompt: list[int]
    reply: list[int]  # with the token that ended it
    text: str
    reward: float


def advantages(rewards: Sequence[float]) -> list[float]:
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, deviation = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (deviation + 1e-4) for reward in rewards]


def grpo_loss(model: Model, passed: Pass, execution: Execution) -> Tensor:
    """Each target carries its reply's advantage."""
    targets, advantage = split_values(passed.targets)
    log_probs = -model.scorer(execution).target_losses(passed._replace(targets=targets))
    return -(advantage * (log_probs - log_probs.detach()).exp()).sum()


class GrpoObjective:
    name, divergence_advice, can_extend = "grpo", "Lower grpo.lr.", False

    def __init__(self, job: Job, config: GrpoConfig, tokenizer: Tokenizer) -> None:
        self.shape, self.settings, self.config = job.shape(tokenizer), job.train, config
        self.criterion: Criterion = grpo_loss
        self.tokenizer, self.stop_ids = tokenizer, frozenset(ChatTemplate(tokenizer).stop_ids)
        self.reward = exact if config.reward == "exact" else own_reward(job.plugins[config.reward])
        # Lines of JSON, so that a reward which changes its record changes a copy.
        self.prompts, self.held_out = (
            Path(file).read_bytes().splitlines() for file in (job.train_shards, job.val_shards)
        )
        self.draws = min(config.group, -(-HELD_OUT_REPLIES // len(self.held_out)))
        self.val_tokens = len(self.held_out) * self.draws * COUNTED_TOKENS

    def epochs(self, steps: int) -> dict[str, float]:
        return {"": steps * self.config.prompts / len(self.prompts)}

    def start(self, trainer: Trainer) -> None:
        precision = DECODED_IN.get(trainer.plan.precision, "fp32")
        self.decoder = Decoder(trainer.model, self.tokenizer, precision)

    def batches(self, steps: range, trainer: Trainer) -> Iterator[Step]:
        for step in steps:
            drawn = drawn_items(step, self.config.prompts, len(self.prompts), self.settings.seed)
            own = {(step, n): self.prompts[drawn[n]] for n in trainer.share_of(len(drawn))}
            yield self.step_on(self._groups(trainer, own, self.config.group), trainer)

    def step_on(self, groups: list[list[Rollout]], trainer: Trainer) -> Step:
        """Lay out the replies that have a gradient. Equal ones go in once, with their sum."""
        sequences, factors, packed = [], list[float](), bool(self.shape.packed)
        for group in groups:
            sums, prompt = defaultdict[tuple[int, ...], float](float), group[0].prompt
            for x, advantage in zip(group, advantages([x.reward for x in group]), strict=True):
                sums[tuple(x.reply)] += advantage
            for reply in (reply for reply in sums if sums[reply]):
                whole = Tokenized([*prompt, *reply], [range(len(prompt), len(prompt) + len(reply))])
                sequences.append(pairs_of(whole, self.shape.context, packed=packed))
                factors.append(sums[reply])
        rows, device = (
            laid_out(sequences, self.shape.context, 1, packed=packed),
            trainer.rank.device,
        )
        targets = with_values(rows.targets, torch.tensor(factors)[rows.owners])

        counted = [[(len(x.prompt), len(x.reply), x.reward) for x in group] for group in groups]
        counted = [group for theirs in trainer.rank.gather(counted) for group in theirs]
        asked, said, rewards = zip(*(x for group in counted for x in group), strict=True)
        notes = Notes(
            tokens=sum(asked) + sum(said),
            reward=statistics.fmean(rewards),
            reply_tokens=statistics.fmean(said),
            varied=statistics.fmean(len({x[2] for x in group}) > 1 for group in counted),
        )
        return Step(rows.inputs.to(device), targets.to(device), sum(said), notes)

    def _groups(
        self, trainer: Trainer, prompts: dict[tuple[int, int], bytes], size: int
    ) -> list[list[Rollout]]:
        """Draw and reward replies. A prompt's key, its step and its place there, seeds them."""
        asked, groups = [], []
        self.decoder.refresh()
        for key, line in prompts.items():
            ids = json.loads(line)["ids"]
            length = min(self.config.max_tokens, self.shape.context - len(ids))
            seeds = (int(digest([self.settings.seed, key, n])[:15], 16) for n in range(size))
            asked.append([Generation(ids, length, Sampling(seed=x), self.stop_ids) for x in seeds])
        self.decoder.run([x for group in asked for x in group], trainer.heartbeat)
        self.decoder.release()
        for group, line in zip(asked, prompts.values(), strict=True):
            texts = [
                self.tokenizer.decode(n for n in x.tokens if n not in self.stop_ids) for x in group
            ]
            with seeded(group[0].sampling.seed):
                rewards = [self.reward(text, json.loads(line)["record"]) for text in texts]
            trainer.heartbeat()
            made = zip(group, texts, rewards, strict=True)
            groups.append([Rollout(x.prompt, x.tokens, text, reward) for x, text, reward in made])
        return groups

    def _held_out(self, trainer: Trainer, stride: int = 1) -> list[tuple[float, int, str]]:
        """Return the reward, length and text of each reply. Every validation has the same seeds."""
        chosen = range(0, len(self.held_out), stride)
        own = {(-1, chosen[n]): self.held_out[chosen[n]] for n in trainer.share_of(len(chosen))}
        groups = self._groups(trainer, own, self.draws)
        found = [(x.reward, len(x.reply), x.text) for group in groups for x in group]
        return [x for theirs in trainer.rank.gather(found) for x in theirs]

    def validate(self, trainer: Trainer, stride: int) -> float:
        return -statistics.fmean(x[0] for x in self._held_out(trainer, stride))

    def before_training(self, validate_all: Callable[[], float]) -> StartRow:
        return {"loss_before": validate_all()}

    def scores(self, trainer: Trainer) -> dict[str, float]:
        rewards, lengths, texts = zip(*self._held_out(trainer), strict=True)
        return {
            "reward": statistics.fmean(rewards),
            "reply_tokens": statistics.fmean(lengths),
            "commonest_reply": max(Counter(map(str.strip, texts)).values()) / len(texts),
            "val_replies": len(texts),
        }

    def results(self, run: FinishedRun, model: Model, folder: Path) -> dict[str, object]:
        before, epochs = 0 - run.log[0]["loss_before"], self.epochs(len(run.log))[""]
        said = _verdict(run, before, several_prompts=len(self.held_out) > 1)
        return {"reward_before": before, "verdict": said, "epochs": round(epochs, 3)}


def _verdict(run: FinishedRun, before: float, *, several_prompts: bool) -> str:
    after, lr = run.scores["reward"], max(row["lr"] for row in run.log)
    change = f"the held-out reward went from {before:.2f} to {after:.2f}"
    if not any(row["varied"] for row in run.log):
        return (
            "nothing was learnt: the reward never varied within a group, and its mean was "
            f"{statistics.fmean(row['reward'] for row in run.log):.2f}. Check grpo.reward and "
            "grpo.max_tokens, or first teach the task with chat.source."
        )
    if several_prompts and (share := run.scores["commonest_reply"]) >= COLLAPSED:
        return (
            f"collapsed: {change}, but {share:.0%} of the replies are the same text. Check that "
            f"grpo.reward depends on the prompt, or set grpo.lr={lr / 3:.2g}."
        )
    if after <= before:
        advice = f"Set grpo.lr={lr / 3:.2g}." if run.curve[len(run.log)] > run.curve[0] else ""
        return f"no better than before: {change}.{run.kept} {advice or 'Raise grpo.steps.'}"
    return f"{IMPROVED}: {change}, with replies of {run.scores['reply_tokens']:.0f} tokens."
