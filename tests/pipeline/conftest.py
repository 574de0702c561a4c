import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers import free_port, wait_until


class Folder:
    def __init__(self, path):
        self.path, self.arguments = path, [str(path)]
        path.mkdir()

    @contextmanager
    def outage(self):
        away = self.path.rename(self.path.with_name("unmounted"))
        yield
        away.rename(self.path)


class Seaweed:
    """A real S3 server on loopback."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        self.ports = {name: free_port() for name in names}
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.arguments = ["s3://runs/lmkiln", "--endpoint-url", self.endpoint]

    def start(self):
        import s3fs

        self.process = subprocess.Popen(
            [
                *("weed", "server", "-s3", f"-dir={self.path}", "-master.telemetry=false"),
                *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
                *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
                *(f"-{name}={port}" for name, port in self.ports.items()),
            ],
            cwd=self.path,
            stdout=(self.path / "log").open("ab"),
            stderr=subprocess.STDOUT,
        )
        client = s3fs.S3FileSystem(endpoint_url=self.endpoint, skip_instance_cache=True)

        def ready():
            assert self.process.poll() is None, (self.path / "log").read_text()[-2000:]
            try:
                client.makedirs("runs", exist_ok=True)
                client.pipe("runs/ready", b"yes")
            except Exception:
                return False
            return True

        wait_until(ready, "the S3 server")

    def stop(self):
        self.process.kill()
        self.process.wait()

    @contextmanager
    def outage(self):
        self.stop()
        yield
        self.start()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def storage(request, tmp_path):
    if request.param == "folder":
        yield Folder(tmp_path / "storage")
        return
    if not shutil.which("weed"):
        pytest.skip(
            "needs SeaweedFS: `make test-all` installs it where micromamba or conda is found"
        )
    server = Seaweed(tmp_path / "storage")
    try:
        server.start()
        yield server
    finally:
        server.stop()
