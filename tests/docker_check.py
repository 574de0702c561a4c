"""Build the Dockerfile and run the demo in it, with buildah and no engine: `make docker-check`.

Needs root, buildah and debootstrap. The base image is made here, so no registry is asked.
"""

import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
DISK_GB = 35  # vfs keeps a whole copy of the image for each container and each commit


def ancestors(pid):
    while pid > 1:
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        yield pid


def main(folder):
    if (free := shutil.disk_usage(folder).free / 1e9) < DISK_GB:
        raise SystemExit(f"This needs {DISK_GB} GB, and {folder} has {free:.0f}. Set TMPDIR.")
    os.environ.update(STORAGE_DRIVER="vfs", BUILDAH_ISOLATION="chroot")
    buildah = ["buildah", "--root", folder / "images", "--runroot", folder / "state"]

    def call(*arguments):
        return subprocess.check_output([*buildah, *arguments], text=True).strip()

    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder / "base"], check=True)
    base = call("from", "scratch")
    call("add", base, folder / "base", "/")
    if authorities := ssl.get_default_verify_paths().cafile:  # the host may be behind a proxy
        call("add", base, shutil.copy(authorities, folder / "host.crt"), "/etc/host.crt")
        call("config", "--env=SSL_CERT_FILE=/etc/host.crt", "--env=PIP_CERT=/etc/host.crt", base)
    call("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
    call("commit", base, "base")
    subprocess.run([*buildah, "bud", "--build-arg=BASE=base", "-t", "lmkiln", CHECKOUT], check=True)

    container, workspace = call("from", "lmkiln"), folder / "workspace"
    workspace.mkdir()
    os.chown(workspace, 1000, 1000)
    assert "/workspace" in call("inspect", "--format={{.OCIv1.Config.Volumes}}", container)
    call("config", "--volume=/workspace-", container)  # or buildah's own would hide the host's
    inside = [*buildah, "run", f"--volume={workspace}:/workspace", container, "--"]
    entrypoint = call("inspect", "--format={{.OCIv1.Config.Entrypoint}}", container)[1:-1].split()
    assert subprocess.check_output([*inside, "id", "-u"], text=True).strip() == "1000"
    subprocess.run([*inside, *entrypoint, "init", "."], check=True)

    # `docker stop` sends SIGTERM to the entrypoint, and to nothing else.
    announcing = ["sh", "-c", 'echo $$ > .lmkiln-pid; exec "$@"', "sh", *entrypoint, "run"]
    with subprocess.Popen([*inside, *announcing]) as first:
        while not any(log.stat().st_size > 3000 for log in workspace.glob(".lmkiln/*/*/log.jsonl")):
            assert first.poll() is None, "the run ended before it trained"
            time.sleep(0.5)
        pid = int((workspace / ".lmkiln-pid").read_text())
        assert first.pid in ancestors(pid), "the container numbers its processes apart"
        os.kill(pid, signal.SIGTERM)
    steps = next(workspace.glob(".lmkiln/*/*/log.jsonl")).read_text().count("\n")
    output = subprocess.check_output([*inside, *entrypoint, "run"], text=True)
    print(output)
    assert f"Resuming from step {steps}." in output and "bits per byte" in output


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="lmkiln-image-") as name:
        Path(name).chmod(0o755)
        main(Path(name))
