"""List the files of a hub data set's subset and split, at one commit."""

import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RevisionNotFoundError
from huggingface_hub.hf_api import RepoFile

from lmkiln.console import say, warn
from lmkiln.data.config import SourceConfig
from lmkiln.data.corpus.layout import DATA_FORMATS, format_of, not_text
from lmkiln.data.hub.failures import with_retries
from lmkiln.errors import LmkilnError, suggest

CONVERSION = "refs/convert/parquet"

_CONVERTED = re.compile(
    r"(?P<subset>[^/]+)/(?P<partial>partial[-/])?(?P<split>[^/]+?)(-part\d+)?/[^/]+\.parquet"
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    commit: str
    path: str
    size: int
    digest: str  # SHA-256 for a large file, and git's SHA-1 for a small one

    def local_copy(self, downloads: Path) -> Path:
        """Return where the file is kept: by content, so a later commit fetches only what is new."""
        return downloads / self.repository / self.digest.replace("/", "")


def list_files(
    config: SourceConfig,
    repository: str,
    section: str = "data",
    formats: tuple[str, ...] = DATA_FORMATS,
) -> list[HubFile]:
    """List a split's files. `section` is where params.yaml has the config's keys."""
    known = config.known_subset
    files, card = _tree(repository, config.revision, known[0].rpartition("/")[0] if known else "")
    if known:
        chosen = [path for path in files if path.startswith(known[0])]
    elif _needs_script(repository, list(files), card):
        return _converted_files(config, repository, section)
    else:
        chosen = _split_files(list(files), card, config, section)
    sizes = {path: files[path].size for path in chosen if format_of(path) in formats}
    if not (readable := sorted(sizes.keys() - not_text(sizes).keys())):
        raise LmkilnError(
            f"{repository} has no {', '.join(formats)} file in that subset and split."
        )
    return [files[path] for path in readable]


def _tree(repository: str, revision: str, folder: str = "") -> tuple[dict[str, HubFile], Any]:
    """Return a revision's files by path, and its card."""
    api, files = HfApi(), {}
    info = with_retries(lambda: api.dataset_info(repository, revision=revision))
    assert info.sha is not None
    tree = partial(api.list_repo_tree, recursive=True, revision=info.sha, repo_type="dataset")
    for entry in with_retries(lambda: list(tree(repository, folder or None))):
        is_inside = ".." not in entry.path.split("/") and not entry.path.startswith("/")
        if isinstance(entry, RepoFile) and is_inside:
            digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
            files[entry.path] = HubFile(repository, info.sha, entry.path, entry.size, digest)
    return files, info.card_data


def _needs_script(repository: str, paths: list[str], card: Any) -> bool:
    """Return whether only a loading script can make the text. lmkiln never runs one.

    The data files of such a repository are the script's own: lists of URLs, or samples.
    """
    has_script = f"{repository.rpartition('/')[2]}.py".lower() in map(str.lower, paths)
    declares_files = any("data_files" in subset for subset in (card or {}).get("configs") or ())
    has_rows = any(format_of(path) in (".parquet", ".jsonl") for path in paths)
    return has_script and not declares_files and not has_rows


def _converted_files(config: SourceConfig, repository: str, section: str) -> list[HubFile]:
    """List a split in the hub's parquet conversion, whose files are SUBSET/SPLIT/NUMBER.parquet."""
    files: dict[str, HubFile] = {}
    if config.revision == "main":  # only that is converted
        with suppress(RevisionNotFoundError):
            files, _ = _tree(repository, CONVERSION)
    found = [match for path in sorted(files) if (match := _CONVERTED.fullmatch(path))]
    if not found:
        raise LmkilnError(
            f"{repository} is made by a loading script, {repository.rpartition('/')[2]}.py, which "
            f"lmkiln does not run, and the hub has no parquet conversion of its {config.revision}. "
            "Name a copy that has data files, or download the text and name its folder."
        )
    subsets = list(dict.fromkeys(match["subset"] for match in found))
    subset = config.subset
    if subset == "auto" and (len(subsets) == 1 or "default" in subsets):
        subset = subsets[0] if len(subsets) == 1 else "default"
    _require(f"{section}.subset", subset, subsets, config)
    found = [match for match in found if match["subset"] == subset]
    _require(f"{section}.split", config.split, (match["split"] for match in found), config)
    found = [match for match in found if match["split"] == config.split]
    say(f"{repository} has a loading script. Reading the hub's parquet conversion of it.")
    if found[0]["partial"]:
        warn(f"The hub has converted only the first part of {repository}, about 5 GB.")
    return [files[match[0]] for match in found]


def _split_files(paths: list[str], card: Any, config: SourceConfig, section: str) -> list[str]:
    """List the files of the wanted subset and split, as `datasets` resolves them.

    It is given a tree of empty files, so it makes no request and runs none of the hub's code.
    """
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs

    subsets = MetadataConfigs.from_dataset_card_data(card) if card else MetadataConfigs()
    subset = config.subset
    if subset == "auto":
        subset = subsets.get_default_config_name() if subsets else "default"
    _require(f"{section}.subset", subset or "auto", list(subsets) or ["default"], config)
    declared = subsets.get(subset, {})
    with tempfile.TemporaryDirectory(prefix="lmkiln-") as name:
        top = Path(name).resolve()
        for path in paths:
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            (top / path).touch()
        base = str(top / declared.get("data_dir", ""))
        try:
            patterns = declared.get("data_files")
            splits = sanitize_patterns(patterns) if patterns else get_data_patterns(base)
        except FileNotFoundError:
            return []
        _require(f"{section}.split", config.split, map(str, splits), config)
        found: set[str] = set()
        for pattern in splits[config.split]:
            if "://" not in pattern:
                with suppress(FileNotFoundError):
                    found.update(resolve_pattern(pattern, base))
        return [path for path in paths if str(top / path) in found]


def _require(key: str, value: str, choices: Iterable[str], config: SourceConfig) -> None:
    if value not in (choices := list(dict.fromkeys(choices))):
        raise LmkilnError(
            f"{key} is {value}, and {config.source} has: {', '.join(choices[:30])}."
            f"{suggest(value, choices)}"
        )
