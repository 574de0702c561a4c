"""The command line's grammar. docs/commands.md and the shells' completions are made from it."""

import argparse
from pathlib import Path

from lmkiln import __version__


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lmkiln", description="Train small language models: one recipe, any hardware."
    )
    parser.add_argument("--version", action="version", version=f"lmkiln {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        """Add a subcommand. `function` is MODULE:NAME within lmkiln.cli, and takes keywords."""
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(function=function)
        return sub

    def staged(name: str, function: str, summary: str) -> argparse.ArgumentParser:
        """Add a subcommand that runs stages."""
        sub = command(name, function, summary)
        sub.add_argument("-v", "--verbose", action="store_true", help="show all that stages print")
        return sub

    sub = command("init", "setup:init", "make a workspace, with git and DVC set up")
    sub.add_argument("folder", metavar="DIR", type=Path)
    sub.add_argument("--preset", metavar="NAME", default="demo", help="default: demo")
    sub.add_argument(
        "--data", metavar="PATH", help="your text: a file, folder, glob or hf:ORG/NAME"
    )
    sub.add_argument(
        "--needs",
        metavar="PATH=SHA256",
        action="append",
        default=[],
        help="refuse unless DIR has this file, as a report's commands do; repeatable",
    )

    sub = command("preset", "setup:apply_preset", "list the presets, or put one in params.yaml")
    sub.add_argument("name", metavar="NAME", nargs="?", help="a file in presets/, without .yaml")

    sub = command("set", "setup:set_values", "change values in params.yaml")
    sub.add_argument("assignments", metavar="KEY=VALUE", nargs="+", help="values are YAML")

    sub = staged("run", "run:run", "run the stages that are stale")
    sub.add_argument("stage", metavar="STAGE", nargs="?", help="stop after this one")
    sub.add_argument("--adopt", action="store_true", help="resume a run that other code began")
    sub.add_argument("--note", metavar="TEXT", help="to show beside it in `lmkiln runs`")

    sub = staged("extend", "run:extend", "take the finished run on to a larger total")
    sub.add_argument("tokens", metavar="TOKENS", help="the new total, as 2M")
    sub.add_argument(
        "--from",
        dest="start",
        metavar="RUN",
        help="any of `lmkiln runs`; params.yaml is left alone",
    )
    sub.add_argument("--note", metavar="TEXT", help="to show beside it in `lmkiln runs`")

    sub = staged("rerun", "run:rerun", "run one stage again on this machine")
    sub.add_argument("stage", metavar="STAGE")

    command("status", "run:status", "show what is stale and why, and how unfinished runs stand")

    sub = command("data", "data:data", "prepare the data, and show its figures and samples")
    sub.add_argument("--step", metavar="N", type=int, help="show the text of that training step")

    sub = command("remote", "storage:remote", "set shared storage")
    sub.add_argument("url", metavar="URL", help="a folder, s3://BUCKET/PATH, or any DVC remote")
    sub.add_argument("--endpoint-url", metavar="URL", help="of an S3 service other than Amazon's")

    sub = command("results", "storage:results", "list a stage's results for the present recipe")
    sub.add_argument("stage", metavar="STAGE")
    sub.add_argument("--use", metavar="N", type=int, help="make that result the current one")

    sub = command("clean", "storage:clean", "remove unfinished runs, or free all but the best")
    sub.add_argument(
        "names", metavar="RUN", nargs="*", help="unfinished, as `lmkiln status` lists them"
    )
    sub.add_argument("--all", dest="everything", action="store_true", help="every unfinished run")
    sub.add_argument("--keep", metavar="N", type=int, help="free all finished runs but the best N")
    sub.add_argument("--shared", action="store_true", help="also from shared storage")
    sub.add_argument("--dry-run", action="store_true", help="with --keep: only show what would go")
    sub.add_argument("--yes", action="store_true", help="with --keep: do not ask at a terminal")

    sub = command("doctor", "machine:doctor", "check and measure this machine")
    sub.add_argument("--refresh", action="store_true", help="keep these measurements for runs")
    sub.add_argument("--full", action="store_true", help="run the GPU check; small without a GPU")
    sub.add_argument("--out", metavar="FILE", type=Path, help="its report; default: gpu-check.json")

    def machine_command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = command(name, f"plan:{name}", summary)
        sub.add_argument("--for", dest="gpu", metavar="GPU", help="predict for a GPU, as rtx4090")
        sub.add_argument(
            "--gpus", "--cards", metavar="N", type=int, default=1, help="how many, with --for"
        )
        sub.add_argument("--price", metavar="AMOUNT", type=float, help="of the machine, per hour")
        return sub

    machine_command("plan", "forecast a run's time, cost, memory and disk")

    sub = machine_command("size", "choose the model and the run's length for a budget")
    budget = sub.add_mutually_exclusive_group(required=True)
    budget.add_argument("--time", metavar="DURATION", help="of the whole run, as 10m or 1h30m")
    budget.add_argument("--cost", metavar="AMOUNT", type=float, help="of the run; needs --price")
    budget.add_argument("--layers", metavar="N", type=int, help="a depth, in place of a budget")
    sub.add_argument("--dry-run", action="store_true", help="leave params.yaml as it is")

    sub = command("scale", "scale:scale", "fit loss against compute, over a ladder of small runs")
    sub.add_argument(
        "--flops", metavar="A,B,C", help="the budgets; default: four, up to 1/4 of the run's"
    )
    sub.add_argument("--predict", metavar="FLOPS", help="default: 4 times the largest budget")
    sub.add_argument(
        "--against",
        metavar="KEY=VALUE",
        nargs="+",
        default=[],
        help="compare with the recipe that these changes make",
    )
    sub.add_argument("--pool", metavar="NAME", help="run them on that pool's machines")
    sub.add_argument("--out", metavar="FILE", type=Path, help="default: scaling.html")

    sub = command("schedule", "experiments:schedule", "serve runs from Prefect, with its UI")
    sub.add_argument("--cron", metavar="'M H D M W'", help="replaces the schedules that it has")
    sub.add_argument("--timezone", metavar="NAME", default="UTC", help="of --cron; default: UTC")
    sub.add_argument("--port", metavar="N", type=int, default=4200, help="default: 4200")
    sub.add_argument("--pool", metavar="NAME", help="work for a pool that machines share")

    sub = staged("sweep", "experiments:sweep", "run every combination of some values")
    sub.add_argument("assignments", metavar="KEY=A,B", nargs="+")
    sub.add_argument("--pool", metavar="NAME", help="run them on that pool's machines")
    sub.add_argument("--note", metavar="TEXT", help="to show beside them in `lmkiln runs`")

    sub = command("runs", "experiments:runs", "list all runs, or bring one's model back")
    sub.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    sub.add_argument("--get", metavar="RUN", help="copy that run's model to a folder")
    sub.add_argument("--out", metavar="DIR", type=Path, help="with --get; default: models/RUN")

    sub = command("compare", "experiments:compare", "tell real differences between runs from noise")
    sub.add_argument("names", metavar="RUN", nargs="*", help="from `lmkiln runs`; default: all")
    sub.add_argument("--out", metavar="FILE", type=Path, help="default: compare.html")
    sub.add_argument(
        "--json", dest="as_json", action="store_true", help="print JSON; a page only with --out"
    )

    sub = command("eject", "setup:eject", "write the architecture as a model.py of your own")
    sub.add_argument("part", choices=["model"])
    sub.add_argument("--out", metavar="FILE", default="model.py", help="default: model.py")

    def model_command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = command(name, f"model:{name}", summary)
        latest = "" if name == "evaluate" else "; or latest, for the run that is training"
        sub.add_argument("model", metavar="MODEL", help=f"a model's folder, or hf:ORG/NAME{latest}")
        sub.add_argument("--trust-code", action="store_true", help="run Python that is in MODEL")
        return sub

    sub = model_command("evaluate", "score a model on tasks")
    sub.add_argument(
        "--task",
        dest="tasks",
        metavar="NAME[=FILE]",
        action="append",
        required=True,
        help="hellaswag, lambada, arc_easy, piqa, core, or your own file; repeatable",
    )
    sub.add_argument("--limit", metavar="N", type=int, help="score the first N items of each")
    sub.add_argument("--shots", metavar="N", type=int, help="solved examples before each item")
    sub.add_argument(
        "--scoring",
        choices=["harness", "core"],
        default="harness",
        help="lm-evaluation-harness's conventions, the default, or those of DCLM's CORE",
    )
    sub.add_argument("--json", dest="as_json", action="store_true", help="print JSON")

    def decoding_command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = model_command(name, summary)
        sub.add_argument(
            "--precision",
            choices=["auto", "fp32", "bf16", "fp16"],
            default="auto",
            type=str.lower,
            help="default: the fastest that agrees with fp32",
        )
        return sub

    def sampling_command(name: str, summary: str, tokens: int) -> argparse.ArgumentParser:
        sub = decoding_command(name, summary)
        sub.add_argument(
            "--max-tokens", metavar="N", type=int, default=tokens, help=f"default: {tokens}"
        )
        sub.add_argument("--temperature", metavar="T", type=float, default=0.8, help="0 is greedy")
        sub.add_argument("--top-k", metavar="K", type=int, default=50, help="default: 50; 0 is all")
        sub.add_argument("--top-p", metavar="P", type=float, default=1.0, help="default: 1")
        sub.add_argument("--seed", metavar="N", type=int, default=0, help="default: 0")
        sub.add_argument("--stop", metavar="TEXT", action="append", default=[], help="repeatable")
        return sub

    sub = sampling_command("generate", "continue a prompt, or a file of them", 100)
    prompt = sub.add_argument("prompt", metavar="PROMPT")
    prompt.required = False  # with nargs="?", an option could not stand between MODEL and PROMPT
    sub.add_argument(
        "--file", metavar="FILE", type=Path, help="in place of PROMPT; prints JSON Lines"
    )

    sub = sampling_command("chat", "talk to a model; from a pipe, each line is a turn", 256)
    sub.add_argument("--system", metavar="TEXT", help="a system message")

    sub = decoding_command("serve", "serve a model by the OpenAI protocol, with a chat page")
    sub.add_argument("--name", metavar="NAME", help="the model's id; default: from its folder")
    sub.add_argument("--port", metavar="N", type=int, default=8000, help="default: 8000")
    sub.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help="others need a key")
    sub.add_argument("--api-key", metavar="KEY", help="or set LMKILN_API_KEY, which `ps` hides")
    sub.add_argument(
        "--cors",
        dest="origins",
        metavar="ORIGIN",
        action="append",
        default=[],
        help="let pages at that origin call it; repeatable",
    )

    def export_command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = command(name, f"model:{name}", summary)
        sub.add_argument("model", metavar="MODEL", help="a model's folder, or hf:ORG/NAME")
        sub.add_argument("--trust-code", action="store_true", help="run Python that is in MODEL")
        kinds = ["none", "f16", "q8_0", "q4_0"]
        sub.add_argument(
            "--quantize", choices=kinds, default="none", type=str.lower, help="hf takes only f16"
        )
        return sub

    formats = ["hf", "gguf", "mlx", "llama2c", "peft"]
    sub = export_command("export", "write a model for transformers, Ollama, MLX or llama2.c")
    sub.add_argument("--format", dest="kind", choices=formats, type=str.lower, required=True)
    sub.add_argument("--out", metavar="DIR", type=Path, required=True, help="a new or empty folder")
    sub.add_argument("--text", metavar="FILE", type=Path, help="to measure quantizing's cost on")

    sub = export_command("publish", "upload a model's export to the Hugging Face hub, with a card")
    sub.add_argument("repository", metavar="ORG/NAME")
    sub.add_argument(
        "--format",
        dest="formats",
        choices=formats,
        type=str.lower,
        action="append",
        default=[],
        help="default: hf; repeatable",
    )
    sub.add_argument("--public", action="store_true", help="without this, it is private")

    sub = command("completion", "reference:completion", "print a shell's completion script")
    sub.add_argument("shell", choices=["bash", "zsh", "tcsh"])
    return parser


def subcommands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    return dict(commands.choices)
