"""Shared storage: DVC's default remote, with lmkiln's own folders beside DVC's objects.

Reaching it imports DVC, so the train stage does that in a process of its own (see mirror.py).
"""

import logging
import os
import re
import shlex
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote, urlsplit

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_incrementing

from lmkiln.console import say
from lmkiln.errors import LmkilnError, Transient
from lmkiln.files import replacing, write_versioned
from lmkiln.storage import filesystems
from lmkiln.workspace.dvc_internals import default_remote, editing_config

NAME = "storage"
PLUGINS = ("s3", "gs", "azure", "ssh", "oss", "hdfs")
LOGIN_SCHEMES = ("ssh", "hdfs", "webhdfs")  # elsewhere, a name before @ may be a token
CLIENTS = ("dvc", "dvc_objects", "fsspec", "s3fs", "botocore", "aiobotocore", "gcsfs", "azure")
SECRETS = re.compile(r"(?<=://)\S*@|\?\S*=\S+")  # a URL's user and password, or its query
CONCURRENT_REQUESTS = 32
TRIES = 3
# A folder remote has this file, which tells it from the mount point of a disk that is missing.
MARKER, MARKER_VERSION = "lmkiln-storage.json", 1
# What DVC and lmkiln keep in a remote. One that plain DVC has filled has these, and no marker.
ENTRIES = ("files", "results", "resume", "runs", "sources", "recipes")

T = TypeVar("T")


class Unreachable(Transient):
    """Shared storage failed. Whoever can go on without it does."""


def without_secrets(text: str) -> str:
    return SECRETS.sub("", text)


def retry(work: Callable[[], T], tries: int = TRIES) -> T:
    """Repeat work that fails, after a longer wait each time."""
    return Retrying(
        retry=retry_if_exception_type(LmkilnError),
        stop=stop_after_attempt(tries),
        wait=wait_incrementing(1, 1),
        reraise=True,
    )(work)


def set_remote(root: Path, url: str, endpoint: str | None) -> str:
    """Make `url` DVC's default remote, verified on every fetch. Returns it as it is recorded."""
    for given in filter(None, (url, endpoint)):
        _refuse_credentials(given)
    scheme = urlsplit(url).scheme
    if scheme in PLUGINS and find_spec(f"dvc_{scheme}") is None:
        raise LmkilnError(f"{scheme}:// needs DVC's plug-in: pip install dvc-{scheme}")
    if endpoint and scheme != "s3":
        raise LmkilnError("--endpoint-url goes with an s3:// address.")
    if not scheme:
        url = os.path.normpath(Path(url).expanduser().absolute())
        try:
            mark(Path(url))
        except OSError as error:
            raise LmkilnError(
                f"Cannot write to the folder {url} ({error.strerror}). Name one that you can."
            ) from None
    with editing_config(root, "repo") as config:
        config["core"]["remote"] = NAME
        config["remote"][NAME] = {"url": url, "verify": "true"}
        config["remote"][NAME] |= {"endpointurl": endpoint} if endpoint else {}
    return url


def _refuse_credentials(url: str) -> None:
    scheme, _, rest = url.partition("://")
    # Up to the last @, since a password may hold any character, / and @ among them.
    login, at, place = rest.rpartition("@")
    name_only = at and ":" not in unquote(login)
    if name_only and scheme.lower() == "azure":
        raise LmkilnError(
            "DVC does not take CONTAINER@ACCOUNT, nor credentials in an address. Give "
            f"azure://CONTAINER/PATH, and then `dvc remote modify {NAME} account_name ACCOUNT`."
        )
    harmless = name_only and scheme.lower() in LOGIN_SCHEMES
    if (at and not harmless) or SECRETS.search(login) or SECRETS.search(place):
        raise LmkilnError(
            "That address holds credentials, and .dvc/config goes into git. Give them in the "
            f"environment, or with `dvc remote modify --local {NAME} KEY VALUE`."
        )


class Remote:
    """Files by their path within the remote. Every failure is raised as `Unreachable`."""

    def __init__(self, root: Path) -> None:
        warnings.filterwarnings("ignore", "DSA is deprecated")  # of asyncssh's code, not of any key
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")  # the callers have retries of their own
        with _guard():
            self.name, fs, self._root, self.verifies = default_remote(root)
            self._fs = filesystems.unconnected_copy(fs)
        for client in CLIENTS:  # they log each retry, addresses and all
            logging.getLogger(client).setLevel(logging.CRITICAL)
        self.folder = Path(self._root) if self._fs.protocol == "local" else None
        self.progressed_at = time.monotonic()  # when the storage last answered, or took bytes
        self._seen_marker = False

    def files(self, folder: str) -> list[PurePosixPath]:
        """List every file under a folder, relative to it."""

        def find() -> list[PurePosixPath]:
            if not (found := filesystems.list_files(self._fs, self._path(folder))):
                filesystems.require_bucket(self._fs, self._root)
            return [path for path in found if not path.name.endswith(".tmp")]

        return self._call(find)

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        """Return each file's size in bytes.

        None means that the storage answered, and lacks the file.
        """

        def measure() -> list[int | None]:
            self._fs.fs.invalidate_cache()
            size = partial(filesystems.file_size, self._fs)
            with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
                found = list(pool.map(size, map(self._path, paths)))
            if None in found:
                filesystems.require_bucket(self._fs, self._root)
            return found

        return self._call(measure)

    def get(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        self._call(lambda: self._fs.fs.get_file(self._path(path), str(target)))

    def read(self, path: str) -> bytes | None:
        """Return a file's content, or None if the storage lacks the file."""
        if self.sizes([path]) == [None]:
            return None
        with tempfile.TemporaryDirectory(prefix="lmkiln-") as folder:
            self.get(path, copy := Path(folder, "file"))
            return copy.read_bytes()

    def fetch_new(self, folder: str, local: Path) -> set[str]:
        """Copy the files of a folder that `local` lacks. Returns the names of all that it has."""
        names = set(map(str, self.files(folder)))
        for name in (name for name in names if not (local / name).exists()):
            with replacing(local / name) as new:
                self.get(f"{folder}/{name}", new)
        return names

    def put_new(self, source: Path, path: str) -> None:
        if self.sizes([path]) == [None]:
            self.put(source, path)

    def put(self, source: Path, path: str) -> None:
        """Upload a file, which appears whole or not at all."""
        self._call(lambda: filesystems.put_file(self._fs, source, self._path(path), self._progress))

    def remove(self, folder: str) -> None:
        self._call(lambda: filesystems.remove_tree(self._fs, self._path(folder)))

    def remove_file(self, path: str) -> None:
        self._call(lambda: filesystems.remove_file(self._fs, self._path(path)))

    def _path(self, path: str) -> str:
        return str(self._fs.join(self._root, *path.split("/")))

    def _progress(self) -> None:
        self.progressed_at = time.monotonic()

    def _call(self, operation: Callable[[], T]) -> T:
        """Run an operation that is safe to repeat, on a new connection if the old one is dead."""
        reused = filesystems.has_ssh_connection(self._fs)
        try:
            return self._attempt(operation)
        except Unreachable:
            if not reused:
                raise
        return self._attempt(operation)

    def _attempt(self, operation: Callable[[], T]) -> T:
        with _guard():
            self._require_mounted()
            try:
                result = operation()
            except Exception:
                filesystems.disconnect(self._fs)
                self._fs = filesystems.unconnected_copy(self._fs)
                raise
            finally:
                self._require_mounted()  # a disk that went meanwhile made files look absent
        self._progress()
        return result

    def _require_mounted(self) -> None:
        """Raise if a folder's disk is missing, or files would pile up unshared in its place."""
        if self.folder is None:
            return
        if (self.folder / MARKER).exists():
            self._seen_marker = True
        # Once seen, only the marker will do: a `dvc push` that outlives the disk makes `files`.
        elif self._seen_marker or not _is_used(self.folder):
            found = f"has no {MARKER}" if self.folder.is_dir() else "is not there"
            raise Unreachable(
                f"the folder {self.folder} {found}. Is its disk mounted? If the folder really is "
                f"new, `lmkiln remote {shlex.quote(str(self.folder))}` sets it up"
            )


def open_remote(root: Path) -> Remote:
    """Open the workspace's remote. One from a plain `dvc remote add` is set up on first contact."""
    remote = Remote(root)
    if remote.verifies:
        return remote
    try:
        with _guard():
            if remote.folder and remote.folder.is_dir():
                mark(remote.folder)
    finally:  # or else DVC pulls a corrupt object without a word
        with editing_config(root, "local") as config:
            config["remote"].setdefault(remote.name, {})["verify"] = "true"
    remote.verifies = True
    return remote


@contextmanager
def _guard() -> Iterator[None]:
    try:
        yield
    except Unreachable:
        raise
    except Exception as error:  # each kind of storage has exceptions of its own
        raise Unreachable(without_secrets(f"{type(error).__name__}: {error}")) from None


def mark(folder: Path) -> None:
    """Make the folder if need be, and write the marker. Says so, since the disk may be missing."""
    if (folder / MARKER).exists():
        return
    content = {"about": "lmkiln takes this folder for an unmounted disk if this file is missing."}
    with suppress(OSError) if _is_used(folder) else nullcontext():  # a used one may be read-only
        write_versioned(folder / MARKER, MARKER_VERSION, content)
    if not _is_used(folder):
        say(
            f"The folder {folder} is now marked as new shared storage. If a disk should be "
            f"mounted there, delete {MARKER} from it and mount the disk."
        )


def _is_used(folder: Path) -> bool:
    return any((folder / entry).exists() for entry in ENTRIES)
