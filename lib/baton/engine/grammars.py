"""Gives sequences their guides, and keeps whatever is slow about that off the step loop."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton.core.errors import BatonError
from baton.core.job import Failed
from baton.engine.guide import Guide, check
from baton.engine.loop import Engine
from baton.engine.sequence import Sequence

CACHED_GRAMMARS = 64
TIME_LIMIT_SECONDS = 10.0  # to compile a grammar and catch up with an answer, or to find a mask
SLOW_SECONDS = 0.02  # a guide that took this long finds its next mask beside the steps, not between them
STEP_SECONDS = 0.05  # and so do the rest, once the masks after one step have taken this long together
_THREADS = 2
_GRAMMAR = "grammar"


class Grammars:
    """Its public methods are called on the engine's thread. llguidance compiles and masks without the GIL."""

    def __init__(self, engine: Engine, load_tokenizer: Callable[[], LLTokenizer], vocab_size: int) -> None:
        self._engine = engine
        self._load_tokenizer = load_tokenizer
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None  # it takes tens of megabytes, so it waits for the first grammar
        self._spent = 0.0  # on masks, since the last step
        self._loading = threading.Lock()
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")  # each sequence has one task at most

    def start(self, sequence: Sequence) -> None:
        self._aside(sequence, partial(self._make_guide, sequence))

    def follow(self, sequence: Sequence, tokens: list[int]) -> None:
        assert sequence.guide
        if sequence.guide.seconds > SLOW_SECONDS or self._spent > STEP_SECONDS:
            self._aside(sequence, partial(sequence.guide.follow, tokens))
            return
        if not self._spent:
            self._engine.call_soon(self._begin_step)
        began = time.thread_time()
        try:
            sequence.guide.follow(tokens)
        except BatonError as error:
            self._fail(sequence, str(error))
        self._spent += time.thread_time() - began

    def _begin_step(self) -> None:
        self._spent = 0.0

    def _make_guide(self, sequence: Sequence) -> None:
        job, tokenizer = sequence.job, self._loaded_tokenizer()
        guide = Guide(self._compiled(job.grammar).deep_copy(), tokenizer, self._vocab_size, job.end_tokens)
        guide.start(job.choices[sequence.choice])
        sequence.guide = guide

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._loaded_tokenizer(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        check(matcher)
        return matcher

    def _loaded_tokenizer(self) -> LLTokenizer:
        with self._loading:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
            return self._tokenizer

    def _aside(self, sequence: Sequence, work: Callable[[], None]) -> None:
        sequence.waits.add(_GRAMMAR)
        self._threads.submit(self._run, sequence, work)

    def _run(self, sequence: Sequence, work: Callable[[], None]) -> None:
        """A thread cannot be stopped. Its job fails on time, and llguidance's own limits end its work."""
        if sequence.ended:
            return
        fail = partial(self._engine.call_soon, self._fail, sequence)
        alarm = threading.Timer(TIME_LIMIT_SECONDS, fail, [f"it takes more than {TIME_LIMIT_SECONDS:g} s"])
        try:
            self._loaded_tokenizer()  # which is not this grammar's time
            alarm.start()
            work()
        except BaseException as error:  # a panic in Rust is no Exception, and would leave the job waiting
            fail(str(error))
        else:
            self._engine.call_soon(sequence.waits.remove, _GRAMMAR)
        finally:
            alarm.cancel()

    def _fail(self, sequence: Sequence, reason: str) -> None:
        failure = Failed("invalid_request", f"The grammar cannot be followed: {reason}")
        self._engine.scheduler.fail(sequence, failure)
