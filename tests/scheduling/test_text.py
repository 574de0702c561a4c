"""Text for Prefect's UI: commands are code, and users' text stays text."""

from lmkiln.scheduling.text import as_prose, as_text, plain


def test_text_cannot_leave_its_fence():
    assert as_text("```\n<b>\x1b") == "````text\n```\n<b>\\x1b\n````\n"


def test_only_a_command_becomes_code():
    message = "*a* `b` <i>:\n`lmkiln runs --get a_b` gets it."
    assert as_prose(message) == r"\*a\* \`b\` \<i\>: `lmkiln runs --get a_b` gets it."
    assert plain(message) == '*a* `b` <i>:\n"lmkiln runs --get a_b" gets it.'
