"""A file of prompts: one on each line, or the `prompt` of each record."""

from pathlib import Path

from lmkiln.data.corpus.layout import RECORD_FORMATS, format_of
from lmkiln.data.corpus.tally import Tally
from lmkiln.data.formats.documents import read_records
from lmkiln.data.formats.records import require_column
from lmkiln.data.formats.streams import TextFile
from lmkiln.errors import LmkilnError

COLUMN = "prompt"


def read_prompt_file(path: Path) -> list[str]:
    name, tally = str(path), Tally()
    if not path.is_file():
        raise LmkilnError(f"{name} is not a file.")
    if format_of(name) in RECORD_FORMATS:
        records = read_records(path, name, tally, [COLUMN])
        prompts = [_prompt_of(record, where) for record, where in records]
    else:
        lines = TextFile.detect(path, name, "auto", tally).lines()
        prompts = [line.rstrip() for line in lines if line.strip()]
    if not prompts:
        raise LmkilnError(f"{name} has no prompts.")
    tally.show()
    return prompts


def _prompt_of(record: object, where: str) -> str:
    if isinstance(record, dict):
        try:
            record = record[require_column(list(record), COLUMN, where)]
        except LmkilnError:
            raise LmkilnError(f"{where} should have one field named {COLUMN}.") from None
    if not isinstance(record, str):
        raise LmkilnError(f"{where}: the {COLUMN} should be text, and is {record!r:.60}.")
    return record
