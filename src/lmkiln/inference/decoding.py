"""The decoder: it generates for many prompts at once, in the fastest way that agrees with fp32."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from lmkiln.console import warn
from lmkiln.data.tokenizer.tokenizers import Tokenizer
from lmkiln.errors import LmkilnError
from lmkiln.hardware.process import free_bytes
from lmkiln.inference.batch import Generation, NotFinite
from lmkiln.inference.config import Precision
from lmkiln.inference.runtime import Runtime, Way, can_compile, runtime_of, ways_to_try
from lmkiln.inference.sampling import Sampling, largest
from lmkiln.inference.scheduler import Scheduler
from lmkiln.model.protocol import Model

CACHE_SHARE = 1 / 3  # of the memory that is free once the weights are in place
COMPILE_AFTER = 30.0  # seconds of decoding, which is about what compiling takes
PROBE = "When the train left the station that morning, nobody on board knew where it would stop."
PROBE_TOKENS, PROBE_SAMPLING = 6, Sampling(0.8, top_k=50)
TOLERANCE = 0.06  # of the mean error of a token's log-probability, in nats


class Decoder:
    """`add` generations at any time, and call `step` until they have a finish reason."""

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        precision: Precision = "auto",
        *,
        cache_bytes: int | None = None,
        kept_rows: int = 1,
    ) -> None:
        """It may copy the model's weights, so `refresh` it when they change."""
        self.model, self.tokenizer = model, tokenizer
        self.vocab_size = min(tokenizer.vocab_size, model.shape.vocab_size)
        self.context = model.shape.full_context(tokenizer.special.max_length)
        self.lock = threading.RLock()  # held while generations change
        self._precision, self._cache_bytes, self._kept_rows = precision, cache_bytes, kept_rows
        self._ways, self._is_spoilt = iter(ways_to_try(model, precision)), False
        self._use_next_way([])

    @property
    def way(self) -> Way:
        return self.scheduler.runtime.way

    def add(self, generation: Generation) -> None:
        with self.lock:
            if generation.max_tokens:
                self.scheduler.add(generation)
            else:
                generation.finish_reason = "length"

    def step(self) -> None:
        """Advance the generations that fit by a token. After an error, the others can go on."""
        with self.lock:
            if self._is_spoilt:
                self._use(self.scheduler.runtime, self.scheduler.unfinished())
            # Until the step ends, an error or Ctrl-C would leave the cache half written.
            started, self._is_spoilt = time.perf_counter(), True
            try:
                self.scheduler.step()
            except NotFinite:
                self._leave_half_precision()
            self._is_spoilt = False
            self._seconds_to_compile -= time.perf_counter() - started
            if self._seconds_to_compile < 0:
                self.compile()

    def run(
        self, generations: Sequence[Generation], on_step: Callable[[], object] = lambda: None
    ) -> list[list[int]]:
        """Finish these generations, and return their tokens."""
        try:
            for generation in generations:
                self.add(generation)
            for generation in generations:
                while not generation.finish_reason:
                    self.step()
                    on_step()
        finally:
            for generation in generations:
                generation.end()
        return [generation.tokens for generation in generations]

    def refresh(self) -> None:
        """Take the model's present weights, and forget what was computed with the earlier ones."""
        if self.way.replayed:  # in place, so that its graphs stay valid
            for weight, copy in self.scheduler.runtime.casts.items():
                copy.copy_(weight.detach())
            self.scheduler.rows.forget()
        else:
            self._use(runtime_of(self.model, self.way), [])

    def release(self) -> None:
        """Free what the next `refresh` would make anew. It must come before any more decoding."""
        if not self.way.replayed:
            self._use(Runtime(self.model, self.way), [])

    def compile(self) -> None:
        """Go on with compiled code, if this machine can make it and it agrees with fp32."""
        self._seconds_to_compile = math.inf
        if can_compile(self.way):
            runtime = self.scheduler.runtime.compiled()
            if self._checked(runtime.way, lambda: runtime, sequences=2):
                self._use(runtime, self.scheduler.unfinished())

    def _leave_half_precision(self) -> None:
        way, unfinished = self.way, self.scheduler.unfinished()
        if way.precision == "fp32":
            raise LmkilnError("The model's logits are not finite, so its weights are damaged.")
        warn(f"Not decoding in {way} any longer: the logits are not finite.")
        self._use_next_way(unfinished)

    def _use_next_way(self, generations: list[Generation]) -> None:
        self._seconds_to_compile = COMPILE_AFTER
        for way in self._ways:
            if way == Way():
                self._use(Runtime(self.model), generations)
            elif runtime := self._checked(way, partial(runtime_of, self.model, way)):
                self._use(runtime, generations)
                return

    def _use(self, runtime: Runtime, generations: list[Generation]) -> None:
        """Start with an empty cache."""
        if self._cache_bytes is None:
            self._cache_bytes = int(CACHE_SHARE * free_bytes(self.model.device))
        sizes = self.vocab_size, self.context, self._cache_bytes, self._kept_rows
        scheduler = Scheduler(runtime, *sizes)
        for generation in generations:
            scheduler.add(generation)
        self.scheduler, self._is_spoilt = scheduler, False

    def _checked(self, way: Way, make: Callable[[], Runtime], sequences: int = 1) -> Runtime | None:
        """Make a runtime and return it, or warn that it fails or does not agree with fp32."""
        try:
            if (error := self._error(runtime := make(), sequences)) <= TOLERANCE:
                return runtime
            fault = f"its log-probabilities are {error:.2g} from fp32's, and {TOLERANCE} is allowed"
            if self._precision == "auto" and way.precision != "fp32" and not way.compiled:
                return None  # some models need more precision, which is nobody's fault
        except Exception as failure:  # the compiler's errors have no base class in common
            fault = (
                f"it fails with {type(failure).__name__}: {' '.join(str(failure).split())[:200]}"
            )
        warn(f"Not decoding in {way}: {fault}.")
        return None

    @torch.no_grad()
    def _error(self, runtime: Runtime, sequences: int) -> float:
        """Decode a few tokens, and compare their log-probabilities with a plain pass's."""
        context = self.model.shape.context
        prompt = (self.tokenizer.begin + self.tokenizer.encode(PROBE))[: max(1, context // 2)]
        count = min(PROBE_TOKENS, context - len(prompt) + 1)
        # A second one ends sooner, so that code is compiled both for several rows and for one.
        probes = [
            Generation(prompt, tokens, PROBE_SAMPLING, wants_logprobs=True)
            for tokens in (count, 1)[:sequences]
        ]
        scheduler = Scheduler(runtime, self.vocab_size, context, memory=2**40)
        for probe in probes:
            scheduler.add(probe)
        while scheduler.unfinished():
            scheduler.step()
        ids = torch.tensor([prompt + probes[0].tokens[:-1]], device=self.model.device)
        plain = self.model.logits(self.model(ids)[0, -count:]).log_softmax(1).cpu()
        errors, lowest = [], largest(plain[:, : self.vocab_size], PROBE_SAMPLING.top_k)[:, -1] - 1
        for probe in probes:
            for n, (token, (_, found)) in enumerate(zip(probe.tokens, probe.logprobs, strict=True)):
                if plain[n, token] < lowest[n]:
                    raise ArithmeticError(f"it drew id {token}, which is not among the likeliest")
                wanted = plain[n, list(found)]
                errors.append(wanted.softmax(0) @ (torch.tensor([*found.values()]) - wanted).abs())
        return float(torch.stack(errors).mean())
