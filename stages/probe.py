"""Describe and measure this machine."""

from lmkiln.hardware.probe import probe, show
from lmkiln.pipeline import paths
from lmkiln.pipeline.stage import run_stage


def main() -> None:
    result = probe()
    result.write(paths.PROBE)
    show(result)


if __name__ == "__main__":
    run_stage(main)
