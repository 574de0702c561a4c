"""Atomic writes, locks, and JSON files that carry a format version."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lmkiln.drive import discard
from lmkiln.errors import LmkilnError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes `path` if the block succeeds.

    Nothing is ever written in place: an output may be a hard link into DVC's cache.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    _remove(temporary)
    try:
        yield temporary
        if temporary.is_dir():
            _remove(path)
        temporary.replace(path)
    finally:
        _remove(temporary)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    with replacing(path) as temporary:
        temporary.mkdir()
        yield temporary


def _remove(path: Path) -> None:
    discard(path)
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def require_replaceable(path: Path, mark: str) -> None:
    """Refuse to write over a file, unless it is this command's own, with `mark` near its start."""
    if path.is_dir():
        raise LmkilnError(f"{path} is a folder. Name a file with --out.")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(4096):
                raise LmkilnError(f"{path} exists, and this command did not write it. Move it.")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(content)


def detect_encoding(sample: bytes, whole: Iterable[bytes] = ()) -> str | None:
    """Name the encoding of some text, from a sample and any way to read the whole of it.

    None means that it is no text. ASCII counts as UTF-8. So does UTF-8 with stray bytes, which
    chardet takes for a code page: reading it then fails at the byte, and garbles nothing.
    """
    import chardet  # few stages need it, and a bare GPU node may lack it

    # With older encodings among the candidates, a ½ in Windows-1252 is read as œ.
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=2**20)
    name: str | None = "utf-8" if found["encoding"] == "ascii" else found["encoding"]
    if name is None or name.upper().startswith("UTF") or sample.isascii():
        return name
    chunks: Iterable[bytes] = whole or [sample]
    return "utf-8" if sum(map(_utf8_lead, chunks)) >= 0 else name


def _utf8_lead(chunk: bytes) -> int:
    """Return by how many the bytes of UTF-8's longer characters outnumber the invalid ones."""
    text = chunk.decode(errors="ignore")
    valid, plain = len(text.encode()), len(text.encode("ascii", "ignore"))
    return (valid - plain) - (len(chunk) - valid)


def to_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def write_versioned(path: Path, version: int, content: Mapping[str, object]) -> None:
    write_text(path, to_json({"version": version, **content}))


Migration = Callable[[dict[str, Any]], dict[str, Any]]


def read_json(path: Path) -> dict[str, Any]:
    """Read another program's settings. A file that does not exist has none."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise LmkilnError(f"{path} is damaged: {error}.") from None


def read_versioned(
    path: Path, version: int, migrations: Mapping[int, Migration] | None = None
) -> dict[str, Any]:
    """Return what `write_versioned` stored, in the form of `version`. A newer one is refused.

    `migrations[n]` turns version n into n + 1. A version that only added to the format needs none.
    """
    is_output = "artifacts" in path.parts
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise LmkilnError(f"{path} is missing.{' `lmkiln run` makes it.' * is_output}") from None
    except ValueError as error:
        remedy = "`lmkiln run` restores it." if is_output else "Copy it again from where it came."
        raise LmkilnError(f"{path} is damaged ({error}). {remedy}") from None
    if not isinstance(content, dict) or "version" not in content:
        raise LmkilnError(f"{path} has no format version, so lmkiln did not write it.")
    if type(found := content.pop("version")) is not int or found < 1:
        raise LmkilnError(f"{path} has format version {found!r}, which no lmkiln has written.")
    if found > version:
        raise LmkilnError(
            f"{path} has format version {found}, and this lmkiln reads up to version {version}. "
            "Upgrade lmkiln."
        )
    for older in range(found, version):
        if migrations and older in migrations:
            content = migrations[older](content)
    return content


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(value: object) -> str:
    """Return the SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def md5(path: Path) -> str:
    """Return the hash by which DVC names a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def text_md5(text: str | bytes) -> str:
    content = text.encode() if isinstance(text, str) else text
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def hold_lock(path: Path, *, wait: bool = False) -> IO[bytes]:
    """Lock until the result is closed or this process dies. Raises BlockingIOError if taken."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BaseException:
        file.close()
        raise
    return file


def cache_folder() -> Path:
    """Return the folder of this machine's measurements and kernels. It is safe to delete."""
    if chosen := os.environ.get("LMKILN_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lmkiln"
