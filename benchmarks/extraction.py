"""Extracting web pages beside datatrove, extracting them again, and ten times as many.

Give it a folder of HTML files. datatrove runs in the Python that `--peer` names, as it needs other
versions of some packages. Both read the same WARC files, on every core, and write the text.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lmkiln.console import say, size
from lmkiln.hardware.host import cores

OURS = """
import sys
from pathlib import Path
from lmkiln.data.config import DataConfig
from lmkiln.data.download import download
source, out, workers = sys.argv[1:]
download(DataConfig(source=source), Path(out, "text"), Path(), Path(out), workers=int(workers))
"""
PEER = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.readers import WarcReader
from datatrove.pipeline.writers import JsonlWriter
source, out, workers = sys.argv[1:]
steps = [WarcReader(source), Trafilatura(timeout=30), JsonlWriter(out)]
LocalPipelineExecutor(steps, int(workers), logging_dir=f"{out}/logs", start_method="fork").run()
"""


def timed(python: str, program: str, source: Path, out: Path) -> tuple[float, int]:
    """Return a whole process's seconds, and the peak memory of it and its workers."""
    command, peak = [python, "-c", program, str(source), str(out), str(cores())], 0
    with tempfile.TemporaryFile() as log:
        started, process = time.perf_counter(), psutil.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children(recursive=True)
                peak = max(peak, sum(x.memory_info().rss for x in family))
            time.sleep(0.05)
        if process.returncode:
            log.seek(0)
            raise subprocess.SubprocessError(log.read()[-2000:].decode())
    return time.perf_counter() - started, peak


def write_pages(pages: list[bytes], copies: int, folder: Path) -> Path:
    folder.mkdir()
    for number, page in enumerate(pages * copies):
        (folder / f"{number}.html").write_bytes(page.replace(b"<p>", b"<p>%d " % number, 1))
    return folder


def write_crawl(pages: list[bytes], folder: Path) -> Path:
    """Write a file for each core, since datatrove shares out whole files."""
    folder.mkdir()
    for number, page in enumerate(pages):
        body = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=utf-8\r\n\r\n" + page
        head = (
            f"WARC/1.0\r\nWARC-Type: response\r\nWARC-Record-ID: <urn:page:{number}>\r\n"
            f"WARC-Target-URI: https://example.org/{number}\r\nWARC-Date: 2025-01-01T00:00:00Z\r\n"
            "WARC-Identified-Payload-Type: text/html\r\n"
            f"Content-Type: application/http; msgtype=response\r\nContent-Length: {len(body)}\r\n"
        )
        with (folder / f"{number % cores()}.warc.gz").open("ab") as file:
            file.write(gzip.compress(head.encode() + b"\r\n" + body + b"\r\n\r\n", 6))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", help="a Python that has datatrove[io,processing]")
    arguments = parser.parse_args()
    pages = [path.read_bytes() for path in sorted(arguments.folder.rglob("*.html"))]
    say(f"{len(pages):,} pages, {size(n_bytes := sum(map(len, pages)))}, {cores()} cores")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)

        def run(label: str, source: Path, copies: int = 1, peer: str | None = None) -> None:
            out = root / f"{source.name}-{bool(peer)}"
            seconds, peak = timed(peer or sys.executable, PEER if peer else OURS, source, out)
            rate = copies * n_bytes / 2**20 / seconds
            say(f"{label}: {seconds:.1f} s, {rate:.1f} MB/s, {size(peak)}")

        run("WARC", crawl := write_crawl(pages, root / "crawl"))
        if arguments.peer:
            run("WARC, datatrove", crawl, peer=arguments.peer)
        run("files", write_pages(pages, 1, root / "files"))
        run("ten times the files", many := write_pages(pages, 10, root / "many"), 10)
        (many / "added.html").write_text("<p>One more page.</p>")
        run("the same, with one added", many, 10)


if __name__ == "__main__":
    main()
