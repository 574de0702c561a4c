"""From text to the tokens of each step."""
