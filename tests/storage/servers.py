"""An SFTP server and Azure's emulator, on loopback, as kinds of the `storage` fixture."""

import asyncio
import socket
import subprocess
import threading
from contextlib import contextmanager

from tests.helpers import free_port, wait_until


class Sftp:
    """A real SFTP server, confined to a folder, that takes one user and one key."""

    USER = "ec2-user"

    def __init__(self, path, home):
        import asyncssh

        self.path, self.port, self.connections = path, free_port(), []
        path.mkdir()
        self.host_key, self.key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        (home / ".ssh").mkdir(parents=True)
        self.key.write_private_key(home / ".ssh/id_ed25519")
        self.arguments = [f"ssh://{self.USER}@127.0.0.1:{self.port}/lmkiln"]
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def start(self):
        import asyncssh

        sftp = self
        keys = asyncssh.import_authorized_keys(self.key.export_public_key().decode())

        class Login(asyncssh.SSHServer):
            def connection_made(self, connection):
                self.connection = connection
                sftp.connections.append(connection)

            def begin_auth(self, username):
                if username == sftp.USER:
                    self.connection.set_authorized_keys(keys)
                return True

        async def listen():
            return await asyncssh.listen(
                "127.0.0.1",
                self.port,
                server_factory=Login,
                server_host_keys=[self.host_key],
                sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=bytes(self.path)),
                config=None,
                gss_host=None,
            )

        self.listener = self._run(listen())

    def drop(self):
        """Close every connection, and go on taking new ones."""

        async def abort():
            while self.connections:
                self.connections.pop().abort()

        self._run(abort())

    def go_silent(self):
        """Leave every connection open and unanswered, as a router that forgets them does."""

        async def stop_reading():
            for connection in self.connections:
                if not connection.is_closed():
                    connection._transport.pause_reading()

        self._run(stop_reading())

    def stop(self):
        self.loop.call_soon_threadsafe(self.listener.close)
        self.drop()

    @contextmanager
    def outage(self):
        self.stop()
        yield
        self.start()


class Azurite:
    """Microsoft's emulator of Blob Storage, with its documented development account."""

    KEY = "Eby8vdM02xNOcqFlqUwJPLlmEtlCDXJ1OUzFT50uSRZ6IFsuFq2UVErCz4I6tq/K1SZFPTOtr/KBHBeksoGMGw=="

    def __init__(self, path):
        self.path, self.port = path, free_port()
        path.mkdir()
        self.arguments = ["azure://runs/lmkiln"]
        self.connection_string = (
            f"DefaultEndpointsProtocol=http;AccountName=devstoreaccount1;AccountKey={self.KEY};"
            f"BlobEndpoint=http://127.0.0.1:{self.port}/devstoreaccount1;"
        )

    def start(self):
        from azure.storage.blob import BlobServiceClient

        with (self.path / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [
                    *("azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(self.port)),
                    *("--disableTelemetry", "--skipApiVersionCheck", "--silent"),
                    *("--location", self.path),
                ],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

        def ready():
            assert self.process.poll() is None, (self.path / "log").read_text()[-2000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(ready, "Azurite")
        with BlobServiceClient.from_connection_string(self.connection_string) as client:
            if not client.get_container_client("runs").exists():
                client.create_container("runs")

    def stop(self):
        self.process.terminate()  # on which it writes its tables to disk
        self.process.wait()

    @contextmanager
    def outage(self):
        self.stop()
        yield
        self.start()
