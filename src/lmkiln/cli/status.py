"""`lmkiln status`."""

from pathlib import Path

from lmkiln.checkpoint.folder import step_of
from lmkiln.console import duration, printable, say, table, warn
from lmkiln.recipe.params_file import load_params
from lmkiln.runner.sharing import fetch_recipes
from lmkiln.runner.status import stale_reasons
from lmkiln.runner.workspaces import ready_workspace
from lmkiln.storage import runs
from lmkiln.storage.bulletins import Bulletin, read_bulletins
from lmkiln.storage.mirror import stored_checkpoints
from lmkiln.storage.remote import Remote, Unreachable
from lmkiln.storage.runs import LATEST
from lmkiln.workspace.dvc import has_remote
from lmkiln.workspace.locks import running_stages


def status() -> None:
    root = ready_workspace()
    _show_stages(root)
    done = runs.finished_runs(root)
    here = {run.folder.name: run for run in runs.unfinished_runs(root) if run.folder not in done}
    stored: dict[str, list[str]] = {}
    bulletins: dict[str, Bulletin] = {}
    if has_remote(root):
        try:
            stored, bulletins = stored_checkpoints(remote := Remote(root)), read_bulletins(remote)
        except Unreachable as error:
            warn(f"Cannot list the runs in shared storage ({error}).")

    live = {name for name, run in here.items() if run.is_live}
    for name in sorted(live):
        say(f"\nTraining here: {here[name].progress or 'starting'}.")
        say(f"{name}: {here[name].description}. To try it: lmkiln generate {LATEST} PROMPT")
    for name, news in bulletins.items():
        if news.is_live and name not in live:
            live.add(name)
            as_of = f"as of {duration(news.age)} ago"
            say(printable(f"\nTraining on {news.machine}: {news.progress}, {as_of}."))
            say(printable(f"{name}: {news.description}."))

    rows = [(name, f"step {run.step:,}", run.description) for name, run in here.items()]
    rows += [(name, f"step {step_of(x[0]):,}", "in shared storage") for name, x in stored.items()]
    if rows := [row for row in rows if row[0] not in live]:
        say("\nUnfinished runs. Each resumes with its recipe; `lmkiln clean RUN` removes one.")
        table(sorted(rows))


def _show_stages(root: Path) -> None:
    from lmkiln.hardware.discovery import discover  # imports torch, so only once params are valid

    params = load_params(root)
    if has_remote(root):
        try:
            fetch_recipes(params, root, Remote(root))
        except Unreachable as error:
            warn(f"Cannot look for results in shared storage ({error}).")
    states = {
        name: f"stale: {'; '.join(why)}" if why else "up to date"
        for name, why in stale_reasons(params, root, discover().fingerprint).items()
    }
    table(list((states | dict.fromkeys(running_stages(root), "running")).items()))
