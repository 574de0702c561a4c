"""The door to transformers, whose own code settles what another model's folder means."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lmkiln.errors import LmkilnError


@contextmanager
def using_transformers(failure: str) -> Iterator[Any]:
    """Yield the library with its log and progress bars off. `failure` leads any error's message."""
    import transformers  # it takes seconds, and a run from scratch seldom needs it

    log = transformers.utils.logging
    with ExitStack() as restore, warnings.catch_warnings(action="ignore"):
        restore.callback(log.set_verbosity, log.get_verbosity())
        log.set_verbosity(logging.CRITICAL)
        restore.callback(log.set_tqdm_hook, log.set_tqdm_hook(_without_bar))
        try:
            yield transformers
        except (LmkilnError, MemoryError):
            raise
        except Exception as error:  # its errors have no base class in common
            reason = " ".join(str(error).partition("\n\n")[0].split())[:300]
            raise LmkilnError(f"{failure}: {type(error).__name__}: {reason}") from None


def _without_bar(make: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return make(*arguments, **keywords | {"disable": True})
