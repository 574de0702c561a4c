"""Write the run's report as one HTML file."""

from lmkiln.stage import run_built_in, run_stage


def main() -> None:
    run_built_in("report")  # lmkiln/pipeline/report.py has its settings and its work


if __name__ == "__main__":
    run_stage(main)
