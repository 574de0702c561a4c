"""Tune the model on the conversations, from its last checkpoint if it has one."""

from lmkiln.stage import Recipe, paths, run_stage, write_versioned


def main() -> None:
    if "chat" not in (recipe := Recipe("chat")).settings:  # chat.source is none
        write_versioned(paths.CHAT / "metrics.json", 1, {})
        return
    from lmkiln.stage import tune_chat  # imports torch

    tune_chat(recipe, Recipe("launch"), paths.CONVERSATIONS)


if __name__ == "__main__":
    run_stage(main)
