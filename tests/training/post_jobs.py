"""Post-training jobs, made as the stages make them."""

import json

from lmkiln.data.chat.splits import prepare_records
from lmkiln.hardware.plan import Plan
from lmkiln.pipeline.post_training import Choice, post_job
from lmkiln.plugins.plugin import Plugin
from tests.helpers import conversations, write_lines

REWARD = "def reward(reply, record):\n    return reply.count(record['letter']) / 4\n"


def pairs(count):
    """The chosen reply is the usual one. Some prompts have an earlier round."""
    return [
        {"prompt": x[:-1], "chosen": x[-1]["content"], "rejected": "No" + " no" * (n % 4)}
        for n, x in enumerate(conversations(count))
    ]


def prompts(count):
    return [{"prompt": x[:-1], "letter": "e"} for x in conversations(count)]


def plugin(entry, source, **custom):
    files = {entry.partition(":")[0]: source.encode()}
    return {entry: Plugin(entry=entry, files=files, custom=custom)}


def job_on(root, previous, kind, records, plan=None, *, published=False, reward=REWARD, **keys):
    """Its outputs are in `root/artifacts/train`, where `read_log` looks."""
    (root / "inputs").mkdir(parents=True)
    config = kind(
        source=write_lines(root / "records.jsonl", records).name,
        **keys | ({"reward": "r.py:reward"} if kind.section == "grpo" else {}),
    )
    prepare_records(config, root, root, root / "records")
    plan, out = (
        Plan(**{"micro_batch": 4, "attention": "flash"} | (plan or {})),
        root / "artifacts/train",
    )
    folders = root / "records", previous, root / "inputs", out
    job = post_job(config, *folders, lambda _: Choice(plan), published=published)
    return job.model_copy(
        update={"plugins": plugin("r.py:reward", reward) if config.section == "grpo" else {}}
    )


def metrics_of(root):
    return json.loads((root / "artifacts/train/metrics.json").read_text())


def outcome(root):
    lines = (root / "artifacts/train/log.jsonl").read_text().splitlines()
    log = [json.loads(line) | {"tokens_per_second": 0} for line in lines]
    return log, (root / "artifacts/train/model/model.safetensors").read_bytes()
