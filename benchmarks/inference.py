"""GPT-2's scores in lmkiln, beside lm-evaluation-harness's on the same cores.

Give tasks as NAME=FILE. They need the harness: pip install lm-eval accelerate
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from transformers import AutoModelForCausalLM

from lmkiln.console import say
from lmkiln.data.task_items import Task, parse_sources
from lmkiln.data.tasks import load_task
from lmkiln.evaluation.tasks import score_task
from lmkiln.files import cache_folder
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.interop.loading import open_model

T = TypeVar("T")

NAME = "openai-community/gpt2"


def timed(work: Callable[[], T]) -> tuple[float, T]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def harness_accuracy(peer: Any, task: Task, batch_size: int) -> float:
    """Its own scoring of the requests that it would make for these items."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    pairs = [(item.query, f" {choice}") for item in task.choices for choice in item.choices]
    pairs += [(start, f" {word}") for start, _, word in (p.rpartition(" ") for p in task.passages)]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    results = iter(HFLM(peer, batch_size=batch_size).loglikelihood(requests, disable_tqdm=True))
    right = 0
    for item in task.choices:
        values = [next(results)[0] for _ in item.choices]
        right += values.index(max(values)) == item.gold
    return float(right + sum(greedy for _, greedy in results)) / len(task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--limit", type=int, default=100)
    options = parser.parse_args()
    keep_freed_memory()
    (model, tokenizer), peer = open_model(f"hf:{NAME}"), AutoModelForCausalLM.from_pretrained(NAME)

    for name, source in parse_sources(options.tasks).items():
        task = load_task(name, source, Path(), cache_folder() / "downloads").first(options.limit)
        mine, scores = timed(partial(score_task, model, tokenizer, name, task))
        other, accuracy = min(timed(partial(harness_accuracy, peer, task, n)) for n in (1, 16))
        say(
            f"{name}: {mine:.1f} s, {other / mine:.2f} x the harness at its better batch size; "
            f"acc {scores['acc']:.3f}, and there {accuracy:.3f}"
        )


if __name__ == "__main__":
    main()
