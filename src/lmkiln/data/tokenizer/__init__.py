"""Train, load and run tokenizers."""

INFO_FILE = "tokenizer_info.json"
