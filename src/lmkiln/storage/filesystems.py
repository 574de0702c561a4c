"""File operations that behave alike on each of DVC's filesystems, and never hide a failure.

`fs` is DVC's wrapper, and `fs.fs` the fsspec client inside it, which connects on first use.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from lmkiln.drive import discard
from lmkiln.workspace.dvc_internals import progress_callback

OBJECT_STORES = ("s3", "gs", "azure", "oss")
KEEPALIVE_SECONDS = 15.0  # an SSH server that is silent for four of these counts as gone
CHUNK_BYTES = 2**23


def unconnected_copy(fs: Any) -> Any:
    """Return a filesystem with the same settings, which will make a connection of its own."""
    copy = type(fs)(**fs.config)
    if fs.protocol == "ssh":
        # Without keepalives, a call on a connection that died unannounced waits for ever.
        copy.fs_args.update(
            skip_instance_cache=True, keepalive_interval=KEEPALIVE_SECONDS, keepalive_count_max=3
        )
    return copy


def has_ssh_connection(fs: Any) -> bool:
    return fs.protocol == "ssh" and "fs" in vars(fs)


def disconnect(fs: Any) -> None:
    if has_ssh_connection(fs):
        fs.fs.loop.call_soon_threadsafe(fs.fs.client.abort)


def require_bucket(fs: Any, root: str) -> None:
    """Raise if the bucket is missing, which object stores report just as they do a missing file."""
    bucket = root.lstrip("/").partition("/")[0]
    try:
        if fs.protocol == "oss":  # ossfs also reports a refusal as a missing file, but not in ls
            fs.fs.ls(root)
        elif fs.protocol == "gs":  # gcsfs's info cannot tell an empty bucket from none
            fs.fs.ls(bucket)
        elif fs.protocol in OBJECT_STORES:
            _describe_bucket(fs, bucket)
    except FileNotFoundError:
        raise FileNotFoundError(f"the bucket or container {bucket} does not exist") from None


def _describe_bucket(fs: Any, bucket: str) -> None:
    try:
        fs.fs.info(bucket)
    except Exception as error:
        # Credentials may cover the objects and not the bucket. A refusal shows that it is there.
        if not isinstance(error, PermissionError) and getattr(error, "status_code", 0) != 403:
            raise


def file_size(fs: Any, path: str) -> int | None:
    try:
        info = fs.fs.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if info["type"] == "directory" else int(info["size"])


def list_files(fs: Any, top: str) -> list[PurePosixPath]:
    """List every file under a folder, relative to it."""
    fs.fs.invalidate_cache()
    if fs.protocol in ("local", "ssh", "oss"):  # their `find` takes any OSError for an empty folder
        return list(_walk(fs, top))
    # Some stores, and their consoles, keep an empty object in place of a folder.
    found = (path for path in fs.find(top) if not path.endswith("/") and path != top)
    return [PurePosixPath(*fs.relparts(path, top)) for path in found]


def _walk(fs: Any, folder: str) -> Iterator[PurePosixPath]:
    try:
        entries = fs.fs.ls(folder, detail=True)
    except FileNotFoundError:
        return
    for entry in entries:
        if entry["name"].strip("/") == folder.strip("/"):
            continue
        name = PurePosixPath(entry["name"]).name
        if entry["type"] != "directory":
            yield PurePosixPath(name)
            continue
        with suppress(PermissionError):  # another user's private run must not block this one
            yield from (name / path for path in _walk(fs, fs.join(folder, name)))


def put_file(fs: Any, source: Path, target: str, on_progress: Callable[[], None]) -> None:
    """Upload a file so that it appears whole or not at all."""
    callback = progress_callback(on_progress)
    partial = f"{target}.{uuid.uuid4().hex}.tmp"
    if fs.protocol == "local":
        _copy(source, Path(partial), Path(target), on_progress)
    elif fs.protocol == "s3":  # by default, up to 500 MB are sent between two signs of progress
        fs.fs.put_file(
            str(source), target, callback=callback, chunksize=CHUNK_BYTES, max_concurrency=4
        )
    elif fs.protocol in OBJECT_STORES:
        fs.fs.put_file(str(source), target, callback=callback)
    else:
        fs.makedirs(fs.parent(target), exist_ok=True)
        fs.fs.put_file(str(source), partial, callback=callback)
        fs.move(partial, target)


def _copy(source: Path, partial: Path, target: Path, on_progress: Callable[[], None]) -> None:
    """Copy and rename. DVC's own would make the folders again on a disk that has just gone."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with source.open("rb") as reader, partial.open("wb") as writer:
            while chunk := reader.read(CHUNK_BYTES):
                writer.write(chunk)
                on_progress()
        discard(target)  # a large file is sent again only if it is damaged
        partial.replace(target)
    finally:
        discard(partial)
        partial.unlink(missing_ok=True)


def remove_file(fs: Any, path: str) -> None:
    if fs.protocol == "local":
        discard(Path(path))
    with suppress(FileNotFoundError):
        fs.fs.rm(path)
    fs.fs.invalidate_cache()
    if file_size(fs, path) is not None:
        raise OSError(f"{path} is still there after it was deleted")


def remove_tree(fs: Any, top: str) -> None:
    """Remove a folder if it is there, and check that its files are gone."""
    before = set(list_files(fs, top))
    if fs.protocol == "local":
        discard(Path(top))
    with suppress(FileNotFoundError):
        # dvc-azure turns off the expansion of a folder into its blobs, and so deletes nothing.
        paths = fs.fs.expand_path(top, recursive=True) if fs.protocol == "azure" else top
        fs.fs.rm(paths, recursive=True)
    # A bulk delete succeeds even when the store refuses each of its keys.
    if before and (left := before.intersection(list_files(fs, top))):
        raise OSError(f"{top}/{min(left)} is still there after it was deleted")
