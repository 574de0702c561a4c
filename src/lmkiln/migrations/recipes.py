"""A recipe as the earlier releases wrote it. Their results are filed under the hash of that text.

They left out each later key that was at its default. They also named lmkiln's own code, by hashes
that never changed after the first release; code_hashes.json has those.
"""

import json
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lmkiln.data.config import DataConfig
from lmkiln.data.corpus.layout import CRAWL_FORMATS, PAGE_FORMATS, SHARD_FORMAT, format_of, is_code
from lmkiln.files import text_md5, to_json
from lmkiln.recipe.sources import LocalSource, memory_of
from lmkiln.storage.remote import Remote
from lmkiln.workspace import paths
from lmkiln.workspace.dvc_internals import folder_listing, listing_name

Settings = dict[str, Any]

# What a missing key of params.yaml meant, where that is not today's default.
OLD_DEFAULTS: dict[str, Settings] = {
    "data": {"val_tokens": "100K", "sampling": "head", "dedup": "none"},
    "tokenizer": {"train_pattern": "gpt2", "chat_tokens": False},
    "model": {"arch": "modern", "layers": 4},
    "train": {
        **{"tokens": "1M", "spikes": "skip", "max_epochs": "none"},
        **{"shift_windows": False, "keep": "last", "sampled_softmax": "none"},
    },
    "sample": {"prompts": ["The state of our Union is", "We must"]},
}
# The values that recipes left out. A new key belongs here, with the value that does what was done.
OMITTED: dict[str, Settings] = {
    "data": {
        **{"quoted": "auto", "val_source": "none", "sampling": "head", "seed": 0, "mix": []},
        **{"dedup": "none", "decontaminate": False, "filter": "none"},
    },
    "tokenizer": {"train_pattern": "gpt2", "kind": "bytes", "chat_tokens": False},
    "model": {
        "mlp_width": "auto",
        "head_size": "auto",
        "tied_head": "auto",
        "dropout": 0.0,
        "copy_start": False,
    },
    "train": {
        **{"spikes": "skip", "epochs": "none", "max_epochs": "none", "shift_windows": False},
        **{"val_every": "auto", "keep": "last", "patience": "none", "lineage": []},
        **{"sampled_softmax": "none", "teacher": "none", "teacher_weight": 0.5},
        "loss": "cross_entropy",
    },
    "chat": {"columns": "auto", "teacher": "none", "teacher_weight": 0.5},
    "eval": {"shots": 0, "scoring": "harness"},
    "sample": {"questions": []},
    "export": {"quantize": "none"},
}
# A new model of these had its context as its rotary base.
FITTED_ROTARY = ("lfm2", "modern", "speedrun", "speedrun2")
# The files of a starting model that those releases did not list.
UNREAD = re.compile(
    r"(generation_config|special_tokens_map|added_tokens|model\.safetensors\.index)\.json"
    r"|spiece\.model|additional_chat_templates/.*"
)
OMITTED_IN_MIX = {"subset": "auto", "split": "train", "revision": "main", "val_source": "none"}

# The first release lacked eight stages, and f1ca3a4 the last four. f1ca3a4 gave a stage this recipe
# and this output when it had nothing to do, and left such an output out of the other stages' keys.
UNUSED_RECIPE = to_json({"version": 1, "settings": {"data": {}}, "code": {}})
UNUSED_CONTENT = to_json({"version": 1}).encode()
UNUSED_FILES = {
    "clean": paths.CLEANING / "manifest.json",
    "describe": paths.DESCRIPTION,
    "conversations": paths.CONVERSATIONS / "manifest.json",
    "chat": paths.CHAT_METRICS,
    "preferences": paths.PREFERENCES / "manifest.json",
    "prompts": paths.PROMPTS / "manifest.json",
    "dpo": paths.DPO / "metrics.json",
    "grpo": paths.GRPO / "metrics.json",
}
SINCE_BOTH = ("preferences", "prompts", "dpo", "grpo")
# Every model was whole, so these did not depend on the starting one.
WITHOUT_BASE = ("chat", "evaluate", "sample", "export", "report")

# What f1ca3a4 corrected in the first release's results, as its revision 2 of those stages.
CORRECTED = {
    "evaluate": "val_bpb counted the loss of end-of-text tokens, which have no bytes",
    "report": "its commands trained the demo where a file of yours was missing",
}
# What has been corrected since, in the results of both releases, as today's revision 2.
SINCE = {"sample": "a character of several byte tokens could come out as U+FFFD"}


class Released(NamedTuple):
    text: str
    fault: str = ""  # since corrected, that may have spoilt its results


def released_recipes(stage: str, texts: Mapping[str, str]) -> list[Released]:
    """Return the texts that a stage's recipe had, given every stage's recipe as it is now."""
    if stage not in texts or stage == "tune":  # a plan is for one machine and one release
        return []
    if (recipe := json.loads(texts[stage]))["revision"] > 1 + (
        stage in SINCE
    ) or "opened" in recipe:
        return []
    settings, code = _settings(stage, texts), _code_hashes().get(stage, {})

    def text(own: Mapping[str, str]) -> str:
        hashes = dict(sorted({**own, **recipe["code"]}.items()))
        return to_json({"version": 1, "settings": settings, "code": hashes})

    if stage in SINCE:
        return [Released(text(code), SINCE[stage])]
    if stage in CORRECTED:
        return [Released(text({"revision": "2"})), Released(text(code), CORRECTED[stage])]
    return [Released(text(code), _fault(stage, settings, _settings("download", texts)))]


@cache
def _code_hashes() -> dict[str, dict[str, str]]:
    return dict(json.loads(Path(__file__).with_name("code_hashes.json").read_bytes()))


def _settings(stage: str, texts: Mapping[str, str]) -> Settings:
    settings: Settings = json.loads(texts[stage])["settings"]
    base = json.loads(texts["base"])["settings"]["model"]
    if stage == "describe":  # it only said which of the later keys were set
        data = _settings("report", texts)["data"]
        return {"data": dict.fromkeys((x for x in data if x in OMITTED["data"]), True)}
    if stage in UNUSED_FILES and not settings:
        return {"data": {}}
    if stage == "base":
        settings["files"] = {k: x for k, x in settings["files"].items() if not UNREAD.fullmatch(k)}
    if stage == "conversations":
        settings.pop("data", None)
    if stage == "chat":
        arch = settings["model"].pop("arch")
        settings["model"] |= {"arch": arch} if ".py:" in arch else {}
    if stage in ("train", "report") and base["init"] != "scratch":
        # The starting model decides these, and the recipe had the defaults if they were not stated.
        settings["model"] |= {x: old for x, old in OLD_DEFAULTS["model"].items() if x not in base}
    if stage in ("train", "report"):
        model = settings["model"]
        is_fitted = model["arch"] in FITTED_ROTARY and model["init"] == "scratch"
        old_base = model["context"] if is_fitted else "auto"
        settings["model"] = _without(model, {"rotary_base": old_base})
    for name in OMITTED.keys() & settings.keys() - ({"model"} if stage == "base" else set()):
        settings[name] = _without(settings[name], OMITTED[name])
    if mix := settings.get("data", {}).pop("mix", None):  # it came last
        settings["data"]["mix"] = [_without(source, OMITTED_IN_MIX) for source in mix]
    return settings


def _without(section: Settings, omitted: Settings) -> Settings:
    return {key: x for key, x in section.items() if key not in omitted or x != omitted[key]}


def _fault(stage: str, settings: Settings, download: Settings) -> str:
    """Name any fault that has been corrected since f1ca3a4, if this recipe was open to it."""
    if stage == "tasks" and settings["files"]:
        return "rejected replies were scored, and a stray byte garbled a file"
    if stage == "conversations" and settings.get("chat", {}).get("source", "demo") != "demo":
        return "held-out or rejected replies were trained on, and a stray byte garbled a file"
    if stage == "tokenize" and _is_worth_checking(download):
        return "passages of the validation text were trained on"
    if stage == "download" and _may_be_structured(download["files"]):
        return "web pages, crawls and JSON Lines with no extension kept their markup"
    # A mixture's shards depend on the counts of skipped files, which may differ now.
    is_single = download["files"] and "mix" not in download["data"]
    if stage == "download" and is_single and _is_worth_checking(download):
        return "a stray byte garbled a file, and secrets or a held-out file's copy were trained on"
    return ""


def _may_be_structured(files: Mapping[str, str]) -> bool:
    kinds = list(map(format_of, files))
    has_pages = any(kind in PAGE_FORMATS for kind in kinds) and not is_code(files)
    return (
        has_pages
        or any(kind in CRAWL_FORMATS for kind in kinds)
        or 2 * kinds.count("") > len(kinds)
    )


def _is_worth_checking(download: Settings) -> bool:
    """Text from the hub is too large to prepare again. A recipe that the first release could have
    written keeps its results too, unless it has one file twice."""
    data, files = DataConfig(**download["data"]), download["files"]
    is_tokens = {*map(format_of, files)} == {SHARD_FORMAT}
    is_demo = data.source == "demo" and not (data.mix or files)
    if is_tokens or is_demo or any(source.repository for source in data.sources.values()):
        return False
    has_later_keys = bool(download["data"].keys() & OMITTED["data"].keys())
    return has_later_keys or len(set(files.values())) < len(files)


def unused_output(stage: str) -> tuple[Path, str, bytes]:
    """Return an unused stage's output, its name in DVC's cache, and the object of that name."""
    if (file := UNUSED_FILES[stage]) == paths.DESCRIPTION:
        return file, text_md5(UNUSED_CONTENT), UNUSED_CONTENT
    listing = folder_listing({file.name: text_md5(UNUSED_CONTENT)})
    return file.parent, listing_name(listing), listing


def released_source_record(source: LocalSource, root: Path, remote: Remote) -> bytes:
    """Return the first release's record of a source's files, which it kept by the source's path."""
    return remote.read(f"sources/{memory_of(source.path, root).name}") or b""
