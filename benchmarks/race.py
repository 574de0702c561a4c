"""Train each architecture through the pipeline, and give its tokens, loss and time for each seed.

The text is the source code that is installed here. The `cpu` form takes minutes on one core, and
the `gpu` forms are for an H100. KEY=VALUE changes the recipe, as in train.tokens=100M.
"""

import json
from itertools import product
from typing import get_args

from benchmarks.workspaces import race_parser, race_workspace, run_stage
from lmkiln.console import table
from lmkiln.model.architectures import Arch
from lmkiln.recipe.params_file import set_params
from lmkiln.workspace import paths

FINALISTS = ("lfm2", "speedrun3")


def main() -> None:
    parser = race_parser(__doc__, form="cpu")
    parser.add_argument("--arch", action="append", choices=get_args(Arch), help="may be repeated")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = [["model", "seed", "tokens", "validation loss", "seconds in steps", "on"]]
    with race_workspace(options) as root:
        for seed, arch in product(range(options.seeds), options.arch or FINALISTS):
            set_params(root, {"model.arch": arch, "train.seed": seed})
            run_stage(root, "train")
            found = json.loads((root / paths.TRAIN / "metrics.json").read_bytes())
            figures = f"{found['tokens']:,}", f"{found['val_loss']:.3f}", str(found["seconds"])
            rows.append([arch, str(seed), *figures, found["hardware"]])
    table(rows)


if __name__ == "__main__":
    main()
