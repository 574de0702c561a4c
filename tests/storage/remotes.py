import shutil
import subprocess
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from tests.helpers import free_port, wait_until
from tests.storage.servers import Azurite, Sftp


class Folder:
    def __init__(self, path):
        self.path, self.arguments = path, [str(path)]
        path.mkdir()

    @contextmanager
    def outage(self):
        """The disk is unmounted, which leaves its mount point as an empty folder."""
        away = self.path.rename(self.path.with_name("unmounted"))
        self.path.mkdir()
        yield
        self.path.rmdir()  # fails if anything was written in the disk's place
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


def seaweed(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip(
            "needs SeaweedFS: `make test-all` installs it where micromamba or conda is found"
        )
    return Seaweed(tmp_path / "storage")


def sftp(tmp_path, monkeypatch):
    # Clients find the test's key where they would the user's, and see nothing of the user's.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return Sftp(tmp_path / "storage", tmp_path / "home")


def azurite(tmp_path, monkeypatch):
    if not (shutil.which("azurite-blob") and find_spec("dvc_azure")):
        pytest.skip("needs Azurite and dvc-azure: npm install -g azurite; pip install dvc-azure")
    server = Azurite(tmp_path / "storage")
    # With a connection string, the client looks for no other credentials.
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", server.connection_string)
    monkeypatch.setenv("AZURE_CONFIG_DIR", str(tmp_path / "azure"))
    return server


@pytest.fixture(
    params=[
        "folder",
        pytest.param("s3", marks=pytest.mark.slow),
        pytest.param("ssh", marks=pytest.mark.slow),
        pytest.param("azure", marks=[pytest.mark.slow, pytest.mark.long]),
    ]
)
def storage(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield Folder(tmp_path / "storage")
        return
    server = {"s3": seaweed, "ssh": sftp, "azure": azurite}[request.param](tmp_path, monkeypatch)
    try:
        server.start()
        yield server
    finally:
        server.stop()
