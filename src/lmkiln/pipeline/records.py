"""What the stages that read conversations, preferences and prompts share."""

from pathlib import Path

from lmkiln.data.config import DataConfig, RecordsConfig
from lmkiln.workspace import paths


def store_records(
    config: RecordsConfig, data: DataConfig | None, out: Path, *, with_answers: bool = False
) -> None:
    from lmkiln.data.chat.splits import prepare_records

    home, encoding = paths.home(), (data or DataConfig()).encoding
    prepare_records(config, home, home / paths.DOWNLOADS, out, encoding, with_answers=with_answers)
