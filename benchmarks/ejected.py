"""The race's step in a built-in model and in its ejected copy, taking turns in one process."""

import statistics

from benchmarks.workspaces import race_job, race_parser, race_workspace, run_stage, stepper
from lmkiln.console import table
from lmkiln.hardware.process import keep_freed_memory
from lmkiln.pipeline.eject import eject_model
from lmkiln.pipeline.recipes import workspace_plugins
from lmkiln.recipe.params_file import load_params

WARM_UP, ROUNDS = 10, 100


def main() -> None:
    options = race_parser(__doc__).parse_args()
    keep_freed_memory()
    with race_workspace(options) as root:
        run_stage(root, "tokenize")
        built_in = race_job(root)
        eject_model(root, "model.py")
        plugins = workspace_plugins(load_params(root), root)
        plan = built_in.plan.but(attention="flash")  # the ejected file calls PyTorch's attention
        ejected = race_job(root).model_copy(update={"plugins": plugins, "plan": plan})
        steps = stepper(built_in), stepper(ejected)
        rounds = [[step() for step in steps] for _ in range(WARM_UP + ROUNDS)][WARM_UP:]
    low, median, high = statistics.quantiles(ours / theirs for ours, theirs in rounds)
    row = [built_in.model.arch, f"{median:.2f}", f"{low:.2f} to {high:.2f}"]
    table([["", "ejected speed: median", "quartiles"], row])


if __name__ == "__main__":
    main()
