"""Counts of what was skipped or repaired while reading, so that nothing is lost silently."""

from dataclasses import dataclass, field
from typing import Any, Self

from lmkiln.console import printable, say, size, warn

MOST_NAMED, MOST_SHOWN = 1000, 20  # files for each reason


class Unreadable(Exception):
    """A document gives no text. The message says what kind it is, as a tally's `what`."""


@dataclass
class Item:
    first: str  # where it first happened
    count: int = 0
    bytes: int = 0
    names: list[str] = field(default_factory=list)  # of the files that the user should look at


@dataclass
class Tally:
    items: dict[str, Item] = field(default_factory=dict)

    def note(self, what: str, where: str, n_bytes: int = 0, count: int = 1) -> None:
        self.add(Tally({what: Item(where, count, n_bytes)}))

    def name(self, what: str, file: str) -> None:
        """Note something that the user can mend, for which every file is named."""
        self.add(Tally({what: Item(file, 1, names=[file])}))

    def add(self, other: "Tally", file: str = "") -> None:
        """Add another's counts. Its places may be within a `file`."""
        for what, new in other.items.items():
            item = self.items.setdefault(what, Item(file + new.first))
            item.count += new.count
            item.bytes += new.bytes
            item.names += [file + x for x in new.names[: MOST_NAMED - len(item.names)]]

    def dump(self) -> dict[str, dict[str, Any]]:
        items = ((what, vars(item)) for what, item in self.items.items())
        return {what: {key: x for key, x in item.items() if x != []} for what, item in items}

    @classmethod
    def load(cls, dumped: dict[str, dict[str, Any]]) -> Self:
        return cls({what: Item(**item) for what, item in dumped.items()})

    def show(self) -> None:
        for what, item in self.items.items():
            amount = f" ({size(item.bytes)})" if item.bytes else ""
            if item.names:
                warn(printable(f"{what}: {listed(item.names, item.count)}"))
            else:
                say(printable(f"{what}: {item.count:,}{amount}, the first at {item.first}"))


def listed(names: list[str], count: int) -> str:
    more = f", and {count - MOST_SHOWN:,} more" if count > MOST_SHOWN else ""
    return ", ".join(names[:MOST_SHOWN]) + more
