"""A mixture's sources as parts of one stage's output, each of which an earlier result may supply.

dvc.yaml cannot have a stage for each source, since params.yaml need not have a list to loop over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lmkiln.errors import LmkilnError

# Called with all that a part depends on, its folder, and a function that makes it there.
Reuse = Callable[[object, Path, Callable[[], object]], None]


def always_make(inputs: object, folder: Path, make: Callable[[], object]) -> None:
    make()


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    """Say in any error which source of the mixture it is about."""
    try:
        yield
    except LmkilnError as error:
        if name:
            error.args = (f"In the source {name} of data.mix: {error}",)
        raise
