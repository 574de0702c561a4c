"""Compare an export's tokenizer with the model's on probe texts, and say what differs."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any
from unicodedata import is_normalized

from lmkiln.data.tokenizer.template import ChatTemplate, Message
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.interop.export.tokenizer import BYTES, tokenizer_json

# Most probes start alike, so that a difference at the start of every text is told only once.
START = "Say"
ENDINGS = (
    *("", " hello. It's CamelCase, we'LL see", " 1234567, 3.14 or ½", ' a/b_c("d") {};', " a "),
    *("  a   b", "\n\n  a\t\r\nb\n", " déjà vu", " e\u0301", " \ufb01 \uff21\u00a0\u2026"),
    *(" Привет", " 日本語のテキスト", " हिन्दी ที่นี่", " مرحبا 한국어", " 😀👩\u200d👧"),
)
TALK = [
    Message(role="system", content="Be brief."),
    Message(role="user", content="Say hello."),
    Message(role="assistant", content="Hello."),
    Message(role="user", content="Again?"),
]
RARE_TOKENS = 32  # the most that are probed of each kind
EXAMPLES = 4  # the most that are shown
CONTEXT = 6  # tokens shown on each side of those that differ


@dataclass(frozen=True)
class Runtime:
    """A program's view of an export."""

    name: str
    encode: Callable[[str], list[int]]  # with any beginning token
    decode: Callable[[list[int]], str]
    prompt: Callable[[list[Message]], list[int]] | None = None


class Comparison:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._definition = tokenizer, tokenizer_json(tokenizer)

    def of_tokens(self, runtime: Runtime) -> str | None:
        """Describe the probes that the runtime encodes or decodes in another way, if any."""
        found = [*self._encoded(runtime), *self._decoded(runtime)]
        if not found:
            return None
        more = [f"  and {len(found) - EXAMPLES} more"] * (len(found) > EXAMPLES)
        title = f"{runtime.name} does not tokenize these texts as the model does:"
        return "\n".join([title, *found[:EXAMPLES], *more])

    def of_ends(self, runtime: str, ends: Collection[int]) -> str | None:
        """Describe how the tokens at which a runtime ends a reply differ from the model's."""
        stops, said = ChatTemplate(self._tokenizer).stop_ids, []
        if missing := sorted(stops.difference(ends)):
            said.append(f"{runtime} does not stop at {self.listed(missing)}, and the model does.")
        if extra := sorted(set(ends) - stops):
            said.append(f"{runtime} stops at {self.listed(extra)}, and the model does not.")
        return " ".join(said) or None

    def listed(self, ids: list[int]) -> str:
        return ", ".join(f"{n} {self._names.get(n, '')!r}" for n in ids)

    @cached_property
    def _names(self) -> dict[int, str]:
        vocab = self._definition["model"]["vocab"]  # a unigram model has a list, with scores
        names = {n: x for x, n in vocab.items()} if isinstance(vocab, dict) else {}
        names = names or {n: name for n, (name, _) in enumerate(vocab)}
        return names | {x["id"]: x["content"] for x in self._definition["added_tokens"]}

    @cached_property
    def _probes(self) -> dict[str, list[int]]:
        """Each probe text, and the model's ids for it."""
        words = _rare_words(self._tokenizer, self._definition)
        texts = [START + ending for ending in ENDINGS] + [f" {START}"]
        texts += [form % x for form in (f"{START} %s one", "%s.", f"{START}(%s)\n") for x in words]
        probes = {}
        for text in texts:
            with suppress(LmkilnError):  # the tokenizer lacks one of the characters
                probes[text] = self._tokenizer.encode(text)
        return probes

    def _pairs(self, runtime: Runtime) -> Iterator[tuple[str, list[int], list[int]]]:
        if runtime.prompt and self._tokenizer.special.chat_template:
            template = ChatTemplate(self._tokenizer)
            for talk in (TALK[1:], TALK):
                with suppress(LmkilnError):  # a template may refuse a system message
                    text = template.render(talk, reply=True)
                    yield text, template.prompt(talk), runtime.prompt(talk)
        for text, ids in self._probes.items():
            yield text, self._tokenizer.begin + ids, runtime.encode(text)

    def _encoded(self, runtime: Runtime) -> Iterator[str]:
        told: set[str] = set()
        for text, ours, theirs in self._pairs(runtime):
            steps = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
            edits = [step[1:] for step in steps if step[0] != "equal"]
            if (kinds := {f"{ours[a:b]} {theirs[c:d]}" for a, b, c, d in edits}) - told:
                told |= kinds
                start, after = edits[0][0], len(ours) - edits[-1][1]
                yield _example(
                    text, runtime, *(self._part(x, start, after) for x in (ours, theirs))
                )

    def _decoded(self, runtime: Runtime) -> Iterator[str]:
        stops = self._tokenizer.special.stops  # a reply never shows them
        for text, ids in self._probes.items():
            if self._tokenizer.decode(ids) != text or any(n in stops for n in ids):
                continue
            if (written := runtime.decode(ids)).lstrip() != text.lstrip():
                yield f"  {_quoted(text)}\n    {runtime.name} decodes it as {_quoted(written)}"

    def _part(self, ids: list[int], before: int, after: int) -> str:
        """List the tokens, without most of the equal ones `before` and `after` the difference."""
        start, end = max(0, before - CONTEXT), len(ids) - max(0, after - CONTEXT)
        return "... " * (start > 0) + self.listed(ids[start:end]) + " ..." * (end < len(ids))


def _rare_words(tokenizer: Tokenizer, definition: dict[str, Any]) -> list[str]:
    """Return the text of tokens that plain text would not try: the added and the unmerged."""
    added, model = definition["added_tokens"], definition["model"]
    words = [token["content"] for token in added if not token["special"]]
    merges = model.get("merges", [])
    made = {"".join(x.split(" ") if isinstance(x, str) else x) for x in merges}
    made |= {*BYTES, *(token["content"] for token in added)}
    unmerged = [n for x, n in model["vocab"].items() if x[1:] and x not in made] if merges else []
    words = words[:RARE_TOKENS] + [tokenizer.decode([n]) for n in unmerged[:RARE_TOKENS]]
    return [word for word in words if word and word not in tokenizer.special_ids]


def _example(text: str, runtime: Runtime, ours: str, theirs: str) -> str:
    width = max(len(runtime.name), len("the model")) + 1
    rows = (("the model:", ours), (f"{runtime.name}:", theirs))
    return "\n".join([f"  {_quoted(text)}", *(f"    {who:{width}} {ids}" for who, ids in rows)])


def _quoted(text: str) -> str:
    """Quote a text, with escapes if it would look the same as its normal form."""
    return repr(text) if is_normalized("NFKC", text) else ascii(text)
