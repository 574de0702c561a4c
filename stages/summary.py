"""Copy the headline scores and the curve to files that are small enough for git."""

from lmkiln.stage import paths, run_stage, write_summary


def main() -> None:
    write_summary(paths.TRAIN, paths.EVAL_METRICS, paths.SUMMARY)


if __name__ == "__main__":
    run_stage(main)
