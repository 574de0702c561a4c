"""Describe the data as the model will see it, for `lmkiln data` and the report."""

from lmkiln.stage import describe, load_tokenizer, paths, run_stage, write_description


def main() -> None:
    tokenizer, shards = load_tokenizer(paths.TOKENIZER), (paths.TRAIN_SHARDS, paths.VAL_SHARDS)
    write_description(describe(paths.TEXT, paths.CLEANING, tokenizer, *shards), paths.DESCRIPTION)


if __name__ == "__main__":
    run_stage(main)
