"""Which column or key of a table holds the text."""

from collections.abc import Sequence

from lmkiln.errors import LmkilnError, suggest

USUAL_NAMES = ("text", "content", "body", "document", "story")
CHAT_NAMES = ("messages", "conversations", "instruction")


def find_column(names: Sequence[str], wanted: str) -> str | None:
    """Find the wanted column, or for `auto` the first usual one, in any case and spacing."""
    for candidate in USUAL_NAMES if wanted == "auto" else (wanted,):
        alike = [name for name in names if name.strip().lower() == candidate.strip().lower()]
        if alike:
            return candidate if candidate in alike else alike[0]
    return None


def require_column(names: Sequence[str], wanted: str, where: str) -> str:
    if (name := find_column(names, wanted)) is not None:
        if names.count(name) > 1:
            raise LmkilnError(f"{where}: two columns are named {name}. Rename one.")
        return name
    if wanted == "auto" and len(names) == 1:
        return names[0]
    raise no_column(names, wanted, where)


class NoColumn(LmkilnError):
    """A table lacks the column that was sought."""


def chat_pointer(where: str) -> LmkilnError:
    return NoColumn(
        f"{where}: these are conversations, not documents. Tune on them with `lmkiln set "
        "chat.source=...`, or name a column of plain text in data.text_column."
    )


def no_column(names: Sequence[str], wanted: str, where: str) -> LmkilnError:
    if wanted == "auto" and any(name.strip().lower() in CHAT_NAMES for name in names):
        return chat_pointer(where)
    sought = " or ".join(USUAL_NAMES) if wanted == "auto" else wanted
    hint = "" if wanted == "auto" else suggest(wanted, names)
    return NoColumn(
        f"{where}: no column is named {sought}.{hint} Set data.text_column to one of: "
        f"{', '.join(repr(name[:40]) for name in names[:20])}."
    )
