"""DCLM's CORE: its 22 tasks, and where their files are. The settings are nanochat's."""

import csv
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import httpx
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from lmkiln.console import say, warn
from lmkiln.errors import LmkilnError, Transient
from lmkiln.files import replacing_folder, sha256

BUNDLE_URL = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
ANSWER = "\nAnswer: "


@dataclass(frozen=True)
class CoreTask:
    file: str  # its name, or the end of its path
    shots: int
    chance: float = 0.0
    delimiter: str = " "


TASKS = {
    "hellaswag_zeroshot": CoreTask("hellaswag.jsonl", 0, 0.25),
    "jeopardy": CoreTask("jeopardy_all.jsonl", 10, 0.0, ANSWER),
    "bigbench_qa_wikidata": CoreTask("bigbench_qa_wikidata.jsonl", 10),
    "arc_easy": CoreTask("arc_easy.jsonl", 10, 0.25, ANSWER),
    "arc_challenge": CoreTask("arc_challenge.jsonl", 10, 0.25, ANSWER),
    "copa": CoreTask("copa.jsonl", 0, 0.5),
    "commonsense_qa": CoreTask("commonsense_qa.jsonl", 10, 0.2),
    "piqa": CoreTask("piqa.jsonl", 10, 0.5, ANSWER),
    "openbook_qa": CoreTask("openbook_qa.jsonl", 0, 0.25),
    "lambada_openai": CoreTask("lambada_openai.jsonl", 0),
    "hellaswag": CoreTask("hellaswag.jsonl", 10, 0.25),
    "winograd": CoreTask("winograd_wsc.jsonl", 0, 0.5),
    "winogrande": CoreTask("winogrande.jsonl", 0, 0.5),
    "bigbench_dyck_languages": CoreTask("bigbench_dyck_languages.jsonl", 10),
    "agi_eval_lsat_ar": CoreTask("agi_eval_lsat_ar.jsonl", 3, 0.2),
    "bigbench_cs_algorithms": CoreTask("bigbench_cs_algorithms.jsonl", 10),
    "bigbench_operators": CoreTask("bigbench_operators.jsonl", 10),
    "bigbench_repeat_copy_logic": CoreTask("bigbench_repeat_copy_logic.jsonl", 10),
    "squad": CoreTask("squad.jsonl", 10),
    "coqa": CoreTask("coqa.jsonl", 0),
    "boolq": CoreTask("boolq.jsonl", 10, 0.62, ANSWER),
    "bigbench_language_identification": CoreTask(
        "bigbench_language_identification.jsonl", 10, 0.091
    ),
}


def core_files(source: Path | None, downloads: Path) -> dict[str, tuple[CoreTask, Path]]:
    """Find each task's file, in a folder or zip file of the user's or in the published bundle."""
    if source is None:
        folder = _published(downloads / "core")
    elif source.is_file():
        folder = _unzip(source, downloads / f"core-{sha256(source)[:12]}")
    elif not (folder := source).is_dir():
        raise LmkilnError(f"The folder of task core, {source}, is not on this machine.")
    listed = min(folder.rglob("core.yaml"), default=None)
    tasks = _listed_tasks(listed) if listed else TASKS
    paths = {task: min(folder.rglob(task.file), default=None) for task in tasks.values()}
    found = {name: (task, path) for name, task in tasks.items() if (path := paths[task])}
    if not found:
        raise LmkilnError(f"{folder} has none of CORE's files, such as copa.jsonl or squad.jsonl.")
    if missing := [name for name in TASKS if name not in found]:
        warn(
            f"{folder} lacks {len(missing)} of CORE's {len(TASKS)} tasks, such as {missing[0]}. "
            "The mean of the rest cannot be compared with a published one."
        )
    return found


def _listed_tasks(listing: Path) -> dict[str, CoreTask]:
    """Read a bundle's own list of tasks, and the accuracy of a random guess on each."""
    try:
        table = listing.with_name("eval_meta_data.csv").read_text(encoding="utf-8-sig")
        chance = {x["Eval Task"]: x["Random baseline"] for x in csv.DictReader(table.splitlines())}
        return {
            item["label"]: CoreTask(
                item["dataset_uri"],
                int(item["num_fewshot"][0]),
                float(chance[item["label"]]) / 100,
                item.get("continuation_delimiter", " "),
            )
            for item in YAML(typ="safe").load(listing)["icl_tasks"]
        }
    except (OSError, YAMLError, LookupError, TypeError, ValueError) as error:
        raise LmkilnError(
            f"{listing}, or the eval_meta_data.csv beside it, is not as the published bundle has "
            f"it ({type(error).__name__}: {error})."
        ) from None


def _published(folder: Path) -> Path:
    if folder.is_dir():
        return folder
    say(f"Fetching {BUNDLE_URL}.")
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        try:
            with (
                httpx.stream("GET", BUNDLE_URL, timeout=30, follow_redirects=True) as response,
                (archive := Path(name, "eval_bundle.zip")).open("wb") as file,
            ):
                file.writelines(response.raise_for_status().iter_bytes())
        except httpx.HTTPError as error:
            raise Transient(
                f"Cannot get {BUNDLE_URL} ({str(error).partition(chr(10))[0]}). With a copy of it, "
                "give the task as core=PATH."
            ) from None
        return _unzip(archive, folder)


def _unzip(archive: Path, folder: Path) -> Path:
    if not folder.is_dir():
        try:
            with replacing_folder(folder) as new:
                shutil.unpack_archive(archive, new, "zip")
        except (shutil.ReadError, zipfile.BadZipFile):
            raise LmkilnError(f"{archive.name} is damaged, or is not a zip file.") from None
    return folder
