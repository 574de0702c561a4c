"""The ways of ending that are shown to people without a traceback."""

import difflib
from collections.abc import Iterable

EXIT_REFUSED = 2
EXIT_TRANSIENT = 75  # of a stage; a command reports it as refused
EXIT_STOPPED = 130
EXIT_VARIABLE = "LMKILN_EXIT_FILE"  # for a stage's code and last words, which DVC does not pass on


class LmkilnError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""


class Transient(LmkilnError):
    """Trying again, with nothing changed, may succeed."""


class Stopped(Exception):
    """Training was asked to stop, and did. The message says how much is saved."""


class StageFailed(Exception):
    """A stage has already said what went wrong. The argument is its exit code."""

    def __init__(self, code: int, cause: str = "") -> None:
        super().__init__(code)
        self.cause = cause or f"A stage ended with code {code}, and said why above."

    def __str__(self) -> str:
        return self.cause


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""
