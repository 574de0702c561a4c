"""Read the conversations of chat.source, and hold some out."""

from lmkiln.stage import ConversationsConfig, Recipe, paths, prepare_conversations, run_stage


def main() -> None:
    config, home = (
        ConversationsConfig(**Recipe("conversations").settings.get("chat", {})),
        paths.home(),
    )
    prepare_conversations(config, home, home / paths.DOWNLOADS, paths.CONVERSATIONS)


if __name__ == "__main__":
    run_stage(main)
