"""Read the conversations of chat.source, and hold some out."""

from lmkiln.stage import ConversationsConfig, Recipe, paths, prepare_conversations, run_stage


def main() -> None:
    settings, home = Recipe("conversations").settings, paths.home()
    config = ConversationsConfig(**settings.get("chat", {}))
    encoding = settings.get("data", {}).get("encoding", "auto")
    prepare_conversations(config, home, home / paths.DOWNLOADS, paths.CONVERSATIONS, encoding)


if __name__ == "__main__":
    run_stage(main)
