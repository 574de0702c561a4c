import io

from lmkiln.console import say


def test_text_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "latin-1"))
    say("caf\u00e9 \u20ac")
    assert output.buffer.getvalue() == b"caf\xe9 \\u20ac\n"
