"""Counts of what was skipped or repaired while reading, so that nothing is lost silently."""

from dataclasses import dataclass, field

from lmkiln.console import say, size


@dataclass
class Item:
    first: str  # where it first happened
    count: int = 0
    bytes: int = 0


@dataclass
class Tally:
    items: dict[str, Item] = field(default_factory=dict)

    def note(self, what: str, where: str, n_bytes: int = 0, count: int = 1) -> None:
        item = self.items.setdefault(what, Item(where))
        item.count += count
        item.bytes += n_bytes

    def add(self, other: "Tally") -> None:
        for what, item in other.items.items():
            self.note(what, item.first, item.bytes, item.count)

    def show(self) -> None:
        for what, item in self.items.items():
            amount = f" ({size(item.bytes)})" if item.bytes else ""
            say(f"{what}: {item.count:,}{amount}, the first at {item.first}")
