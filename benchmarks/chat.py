"""Tuning on conversations in lmkiln, beside TRL's SFTTrainer, each in a process of its own.

All take one epoch in about the same number of steps, under AdamW in fp32, with nothing compiled or
recomputed. Speed is over the steps alone, and counts no padding. It needs: pip install trl
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from lmkiln.console import size, table
from lmkiln.data.chat.conversations import Conversation
from lmkiln.data.chat.reading import file_conversations
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.shards.batches import inputs_and_targets
from lmkiln.data.shards.packed import PackedRows, RowOrder, write_rows
from lmkiln.data.task_items import Task
from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.distributed.ranks import Rank
from lmkiln.evaluation.tasks import score_task
from lmkiln.hardware.plan import Plan
from lmkiln.hardware.process import process_peak_bytes
from lmkiln.interop.loading import model_tokenizer, open_model
from lmkiln.model.store import fill, save_model, stored_weights
from lmkiln.model.transformer import Transformer
from lmkiln.training.post_config import ChatConfig
from lmkiln.training.step import Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, ROWS, LR, HELD_OUT = 256, 2, 1e-4, 50
CPU = torch.device("cpu")

Result = tuple[float, int]  # seconds in steps, and the process's peak memory


def ours(rows: Path, out: Path) -> Result:
    loaded, tokenizer = open_model(f"hf:{MODEL}")
    model = Transformer(loaded.shape.model_copy(update={"context": CONTEXT, "packed": True}))
    fill(stored_weights(model), stored_weights(loaded), out)
    del loaded
    order = RowOrder(PackedRows(rows, CONTEXT), ROWS, seed=0)
    config = ChatConfig(epochs=1, batch_tokens=ROWS * CONTEXT, lr=LR)
    settings = config.settings(model.shape, order.data.count, published=True)
    trainer = Trainer(model, settings, Plan(micro_batch=ROWS, attention="strips"), Rank(CPU))
    started = time.perf_counter()
    for step in range(settings.steps):
        inputs, targets = inputs_and_targets(torch.from_numpy(order.read(step, range(ROWS))))
        _, norm = trainer.backward(inputs, targets, scored=order.scored(step))
        trainer.update(norm, settings.lr_factor(step))
    result = time.perf_counter() - started, process_peak_bytes(CPU)
    out.mkdir()
    save_model(model, tokenizer.hash, out)
    tokenizer.save(out)
    return result


def theirs(talks: list[Conversation], steps: int, packing: bool, out: Path) -> Result:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    marks = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            marks.append(time.perf_counter())

    config = SFTConfig(
        output_dir=str(out),
        num_train_epochs=1,
        per_device_train_batch_size=ROWS if packing else -(-len(talks) // steps),
        packing=packing,
        max_length=CONTEXT,
        learning_rate=LR,
        warmup_steps=1,
        adam_beta2=0.95,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        model_init_kwargs={"dtype": torch.float32},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = Dataset.from_list([{"prompt": x[:-1], "completion": x[-1:]} for x in talks])
    trainer = SFTTrainer(MODEL, config, train_dataset=rows, callbacks=[Clock()])
    trainer.train()
    result = sum(marks), process_peak_bytes(CPU)
    trainer.save_model(str(out))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="conversations of one round, in any layout")
    parser.add_argument("--conversations", type=int, default=96)
    arguments = parser.parse_args()
    read = file_conversations(arguments.file, arguments.file.name, Tally())
    held_out = Task.model_validate({"conversations": list(islice(read, HELD_OUT))})
    talks = list(islice(read, arguments.conversations))

    def loss(model: str) -> str:
        return f"{score_task(*open_model(model), 'held out', held_out)['loss']:.4f}"

    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        template, rows = ChatTemplate(model_tokenizer(f"hf:{MODEL}")), Path(name, "rows")
        packing = write_rows(map(template.tokenize, talks), rows, CONTEXT, packed=True)
        steps = -(-packing.rows // ROWS)
        trainers: dict[str, Callable[[Path], Result]] = {
            "lmkiln": partial(ours, rows),
            "TRL, padded": partial(theirs, talks, steps, False),
            "TRL, packed": partial(theirs, talks, steps, True),
        }
        results = [("before", "", "", loss(f"hf:{MODEL}"))]
        for label, train in trainers.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, memory = process.submit(train, Path(name, label)).result()
            speed = f"{packing.tokens / seconds:.1f}"
            results.append((label, speed, size(memory), loss(str(Path(name, label)))))
    table([(f"{steps} steps", "tokens/s", "memory", "held-out loss"), *results])


if __name__ == "__main__":
    main()
