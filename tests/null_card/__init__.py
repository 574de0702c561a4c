"""The null card: a stand-in for NVIDIA's driver that allocates and counts, and computes nothing.

Torch's CUDA allocator, autograd, Inductor and Triton's compiler run on it for real. It shows
crashes, wrong devices and dtypes, graph breaks, launches, waits and peak memory. It cannot show
values or speed: whatever is read back from it is zero.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]
CAPABILITIES = {"t4": 75, "a100": 80, "4090": 89, "h100": 90}
AVAILABLE = sys.platform == "linux" and shutil.which("gcc") and all(map(Path.is_dir, HEADERS))
NEEDS = "the null card needs Linux, gcc, and torch built for CUDA 13"


def build(folder):
    """Compile the driver into that folder."""
    source = (HERE / "driver.c").read_text()
    for macro, names in (("LAUNCHES", "launches.txt"), ("DOES_NOTHING", "no-ops.txt")):
        source += "".join(f"{macro}({name})\n" for name in (HERE / names).read_text().split())
    command = ["gcc", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-ldl"]
    command += [*(f"-I{path}" for path in HEADERS), "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def environment(folder, gpu, count=1):
    """Variables under which a process sees that many such GPUs, once `build` has run.

    Its caches are in the folder too: what is measured or compiled here must never reach a real run.
    """
    return {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"} | {
        "NULL_CC": str(CAPABILITIES[gpu]),
        "NULL_CARDS": str(count),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "DISABLE_PTXAS_OPT": "1",  # the kernels never run, and optimising them takes most time
        "LMKILN_CACHE": str(folder / f"lmkiln-{count}-{gpu}"),  # nvidia-smi cannot tell them apart
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }
