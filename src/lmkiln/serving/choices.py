"""From a request's options to its choices, each of which gives its reply piece by piece."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from llguidance import LLTokenizer

from lmkiln.data.tokenizer.template import ChatTemplate
from lmkiln.errors import LmkilnError
from lmkiln.inference.batch import ALTERNATIVES, LogProbs
from lmkiln.inference.completion import Completion, Settings, reply
from lmkiln.inference.decoding import Decoder
from lmkiln.inference.sampling import Sampling, penalties
from lmkiln.model.protocol import Model
from lmkiln.serving.grammar import Constraint, grammar_of, vocabulary_of
from lmkiln.serving.protocol import CHOICE_LIMIT, ApiError, ChatOptions, Options, TextOptions, Tool
from lmkiln.serving.tools import ReplyParser, Said, require_known_calls

LOGIT_ROWS = 256
PAST_THE_CONTEXT = 4096  # tokens that a plain completion may have, even if they do not all fit

Scored = tuple[int, LogProbs | None]  # a token; nothing predicts a prompt's first


@dataclass
class Piece:
    """A part of one choice. The last part has a finish reason."""

    index: int
    said: Said = field(default_factory=Said)
    scored: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Choice:
    index: int
    completion: Completion
    echo: str | None = None
    parser: ReplyParser | None = None
    one_call: bool = False
    constraint: Constraint | None = None
    is_done: bool = False
    _read: int = 0  # tokens

    def start(self) -> list[Piece]:
        self.completion.start()
        if self.echo is None:
            return []
        generation, model = self.completion.generation, self.completion.decoder.model
        vocab_size, scored = self.completion.decoder.vocab_size, []
        if generation.wants_logprobs:
            scored = _scored_prompt(model, generation.prompt, vocab_size)
        return [Piece(self.index, Said(self.echo), scored)]

    def poll(self) -> list[Piece]:
        """Return what is new since the last call."""
        generation, read = self.completion.generation, self._read
        if self.is_done or (len(generation.tokens) == read and not generation.finish_reason):
            return []
        text, self._read = self.completion.take(), len(generation.tokens)
        reason: str | None = generation.finish_reason
        said = self.parser.feed(text, is_last=bool(reason)) if self.parser else Said(text)
        if self.one_call and said.calls:
            generation.end()
            said.calls, reason = said.calls[:1], "stop"
        scored: list[Scored] = list(
            zip(generation.tokens[read:], generation.logprobs[read:], strict=False)
        )
        pieces = [Piece(self.index, said, scored)] if scored or said != Said() else []
        if not reason:
            return pieces
        if self.constraint:
            self.constraint.require_valid()
        self.is_done, has_called = True, self.parser and self.parser.calls
        reason = "tool_calls" if has_called and reason == "stop" else reason
        return [*pieces, Piece(self.index, finish_reason=reason)]


@torch.no_grad()
def _scored_prompt(model: Model, ids: list[int], vocab_size: int) -> list[Scored]:
    """Score a prompt in fp32, as evaluation does."""
    tokens, found = torch.tensor(ids, device=model.device), []
    hidden = model(tokens[None])[0, :-1]
    for part, targets in zip(hidden.split(LOGIT_ROWS), tokens[1:].split(LOGIT_ROWS), strict=True):
        logprobs = model.logits(part).log_softmax(1)
        values, likeliest = logprobs[:, :vocab_size].topk(min(ALTERNATIVES, vocab_size))
        own = logprobs.gather(1, targets[:, None])[:, 0]
        for x, others, their in zip(own.tolist(), likeliest.tolist(), values.tolist(), strict=True):
            found.append(LogProbs(x, dict(zip(others, their, strict=True))))
    return list(zip(ids, [None, *found], strict=True))


class Chooser:
    """Makes the choices of a request, and refuses one that the model cannot answer."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.template = decoder, ChatTemplate(decoder.tokenizer)

    def for_text(self, options: TextOptions) -> list[Choice]:
        if len(options.prompts()) * options.n > CHOICE_LIMIT:
            raise ApiError(400, f"At most {CHOICE_LIMIT} prompts, times n, are allowed.", "prompt")
        tokenizer, choices = self.decoder.tokenizer, list[Choice]()
        for prompt in options.prompts():
            ids = tokenizer.begin + tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            length = min(options.max_tokens, max(PAST_THE_CONTEXT, self._room(ids, "prompt")))
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            for settings in _settings(options, length):
                completion = Completion(self.decoder, ids, settings)
                _configure(completion, options, wants_logprobs=options.logprobs is not None)
                choices.append(Choice(len(choices), completion, text if options.echo else None))
        return choices

    def for_chat(self, options: ChatOptions) -> list[Choice]:
        functions, schema = options.callable_functions(), options.response_format.required_schema()
        unset = {"function": {"strict"}}
        tools = [
            {"type": "function"} | x.model_dump(exclude_unset=True, exclude=unset)
            for x in options.tools
        ]
        try:
            messages = [message.plain() for message in options.messages]
            if functions:
                require_known_calls(self.template)
            prompt = self.template.prompt(messages, tools if functions else [])
        except (LmkilnError, RecursionError) as error:
            raise ApiError(400, str(error), "messages") from None
        room = self._room(prompt, "messages")
        length = min(room, options.max_completion_tokens or options.max_tokens or room)
        several = options.parallel_tool_calls and not isinstance(options.tool_choice, Tool)
        grammar = None
        if options.must_call or schema is not None:
            grammar = grammar_of(None if options.must_call else schema, functions, several)
        choices = []
        for index, settings in enumerate(_settings(options, length)):
            completion = reply(self.decoder, self.template, prompt, settings)
            _configure(completion, options, wants_logprobs=options.logprobs)
            parser = ReplyParser(self.template, prompt, calls=bool(functions), thinks=not grammar)
            choices.append(choice := Choice(index, completion, parser=parser, one_call=not several))
            if grammar:
                param = "tools" if options.must_call else "response_format"
                choice.constraint = Constraint(
                    self._vocabulary, self.template.stop_ids, grammar, param
                )
                completion.generation.biases.append(choice.constraint)
                completion.ending = choice.constraint.ending
        return choices

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return vocabulary_of(self.decoder.tokenizer, self.template.stop_ids)

    def _room(self, prompt: Sequence[int], param: str) -> int:
        """Return how many tokens fit after the prompt. One can always be drawn."""
        if len(prompt) > (context := self.decoder.context):
            message = f"The prompt has {len(prompt)} tokens, and the context {context}."
            raise ApiError(400, message, param, "context_length_exceeded")
        if (largest := max(prompt, default=0)) >= self.decoder.vocab_size:
            raise ApiError(400, f"The model has no token {largest}.", param)
        return max(1, context - len(prompt))


def _settings(options: Options, max_tokens: int) -> list[Settings]:
    """Return the settings of a prompt's n choices, whose seeds count up."""
    first = secrets.randbits(63) if options.seed is None else options.seed
    filters = options.temperature, max(0, options.top_k), options.top_p
    seeds = range(first, first + options.n)
    return [Settings(max_tokens, Sampling(*filters, seed), options.stop) for seed in seeds]


def _configure(completion: Completion, options: Options, *, wants_logprobs: bool) -> None:
    completion.generation.wants_logprobs = wants_logprobs
    if any(amounts := (options.frequency_penalty, options.presence_penalty)):
        completion.generation.biases.append(penalties(*amounts, completion.decoder.vocab_size))
