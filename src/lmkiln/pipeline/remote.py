"""Shared storage: DVC's default remote, with lmkiln's own folders beside DVC's objects.

Reaching it imports DVC, so the train stage does that in a process of its own (see mirror.py).
"""

import configparser
import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from lmkiln.errors import LmkilnError, Transient
from lmkiln.pipeline import dvc

NAME = "storage"
PLUGINS = ("s3", "gs", "azure", "ssh", "oss", "hdfs")
CLIENTS = ("dvc", "dvc_objects", "fsspec", "s3fs", "botocore", "aiobotocore", "gcsfs", "azure")
SECRETS = re.compile(r"(?<=://)\S*@|\?\S*=\S+")  # a URL's user and password, or its query


class Unreachable(Transient):
    """Shared storage failed. Whoever can go on without it does."""


def without_secrets(text: str) -> str:
    return SECRETS.sub("", text)


def set_remote(root: Path, url: str, endpoint: str | None) -> str:
    """Make `url` DVC's default remote, verified on every fetch. Returns it as it is recorded."""
    for given in filter(None, (url, endpoint)):
        # A user's name alone is no secret, and SSH needs one.
        if "://" in given and SECRETS.search(re.sub(r"^ssh://\w+@", "", given)):
            raise LmkilnError(
                "That address holds credentials, and .dvc/config goes into git. Give them in the "
                f"environment, or with `dvc remote modify --local {NAME} KEY VALUE`."
            )
    scheme = urlsplit(url).scheme
    if scheme in PLUGINS and find_spec(f"dvc_{scheme}") is None:
        raise LmkilnError(f"{scheme}:// needs DVC's plug-in: pip install dvc-{scheme}")
    if endpoint and scheme != "s3":
        raise LmkilnError("--endpoint-url goes with an s3:// address.")
    if not scheme:
        url = str(Path(url).expanduser().absolute())
        Path(url).mkdir(parents=True, exist_ok=True)
    dvc.ask(root, "remote", "add", "--default", "--force", NAME, url)
    dvc.ask(root, "remote", "modify", NAME, "verify", "true")
    if endpoint:
        dvc.ask(root, "remote", "modify", NAME, "endpointurl", endpoint)
    return url


def has_remote(root: Path) -> bool:
    config = configparser.ConfigParser(interpolation=None, strict=False)
    config.read([root / ".dvc/config", root / ".dvc/config.local"], encoding="utf-8")
    return bool(config.get("core", "remote", fallback=None))


class Remote:
    """Files by their path within the remote. Every failure is raised as `Unreachable`."""

    def __init__(self, root: Path) -> None:
        from dvc.repo import Repo

        for client in CLIENTS:  # they log each retry, addresses and all
            logging.getLogger(client).setLevel(logging.CRITICAL)
        os.environ.setdefault("AWS_MAX_ATTEMPTS", "2")  # the callers have retries of their own
        with _guard(), Repo(str(root)) as repository:
            remote = repository.cloud.get_remote()
            self.name, self.verifies = remote.name, bool(remote.config.get("verify"))
            self._fs, self._root = remote.fs, remote.path

    def _path(self, path: str) -> str:
        # Or else files would pile up, unshared, where a disk ought to be mounted.
        if self._fs.protocol == "local" and not Path(self._root).is_dir():
            raise Unreachable(f"the folder {self._root} is not there")
        return str(self._fs.join(self._root, *path.split("/")))

    def files(self, folder: str) -> list[PurePosixPath]:
        """All that lies under a folder, relative to it."""
        with _guard():
            top = self._path(folder)
            self._fs.fs.invalidate_cache()
            found = [self._fs.relparts(path, top) for path in self._fs.find(top)]
        return [PurePosixPath(*parts) for parts in found if not parts[-1].endswith(".tmp")]

    def get(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _guard():
            self._fs.fs.get_file(self._path(path), str(target))

    def put(self, source: Path, path: str) -> None:
        """Object stores show a file only once it is whole. Elsewhere, a rename sees to that."""
        with _guard():
            target = self._path(path)
            if self._fs.protocol in ("s3", "gs", "azure", "oss"):
                self._fs.fs.put_file(str(source), target)
                return
            self._fs.makedirs(self._fs.parent(target), exist_ok=True)
            self._fs.fs.put_file(str(source), partial := f"{target}.{uuid.uuid4().hex}.tmp")
            self._fs.move(partial, target)

    def remove(self, folder: str) -> None:
        with _guard(), suppress(FileNotFoundError):
            self._fs.fs.invalidate_cache()
            self._fs.fs.rm(self._path(folder), recursive=True)


@contextmanager
def _guard() -> Iterator[None]:
    try:
        yield
    except Unreachable:
        raise
    except Exception as error:  # each kind of storage has exceptions of its own
        raise Unreachable(without_secrets(f"{type(error).__name__}: {error}")) from None
