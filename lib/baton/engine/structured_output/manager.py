"""Gives sequences their guides, and keeps whatever is slow about that off the step loop.

Small grammars, large grammars and masks each have threads of their own, so that none waits for slower work.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial

from llguidance import LLTokenizer

from baton.engine.loop import Engine
from baton.engine.scheduler.sequence import Sequence
from baton.engine.structured_output.forced_tokens import CompiledGrammar
from baton.engine.structured_output.matcher import GrammarMatcher
from baton.protocol.job import Failed
from baton.utils.clock import active_time
from baton.utils.errors import BatonError
from baton.utils.thread_pool import FairThreadPool

CACHED_GRAMMARS = 64
MAX_CACHED_COMPILE_SECONDS = 4.0  # of them all. llguidance tells no sizes, so this bounds their memory.
SMALL_GRAMMAR_CHARACTERS = 32 << 10
TIME_LIMIT_SECONDS = 10.0  # to compile a grammar, or to catch up with an answer
SLOW_SECONDS = 0.02  # a guide that took this long finds its next mask beside the steps, not between them
STEP_SECONDS = 0.05  # and so do the rest, once the masks after one step have taken this long together
_GRAMMAR = "grammar"


class _Cache:
    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[CompiledGrammar, float]] = OrderedDict()

    def get(self, text: str) -> CompiledGrammar | None:
        if text not in self._entries:
            return None
        self._entries.move_to_end(text)
        return self._entries[text][0]

    def put(self, text: str, grammar: CompiledGrammar, seconds: float) -> None:
        entries = self._entries
        while entries and seconds + sum(cost for _, cost in entries.values()) > MAX_CACHED_COMPILE_SECONDS:
            del entries[max(entries, key=lambda other: entries[other][1])]
        entries[text] = grammar, seconds
        if len(entries) > CACHED_GRAMMARS:
            entries.popitem(last=False)


class StructuredOutputManager:
    """Its public methods are called on the engine's thread. llguidance compiles and masks without the GIL."""

    def __init__(self, engine: Engine, load_tokenizer: Callable[[], LLTokenizer], vocab_size: int) -> None:
        self._engine = engine
        self._load_tokenizer = load_tokenizer
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._spent = 0.0  # on masks, since the last step
        self._loading = threading.Lock()
        self._cache = _Cache()
        self._compiling: dict[str, list[Sequence]] = {}  # by grammar: the sequences that wait for it
        self._small, self._large = FairThreadPool(2, "small-grammar"), FairThreadPool(1, "large-grammar")
        self._masks = FairThreadPool(2, "mask")

    def index_vocabulary(self) -> None:
        """Call it before any stream runs, as it holds the GIL. If it fails, each job with a grammar is told why."""
        wait([self._small.submit("", 0, self._loaded_tokenizer)])

    def start(self, sequence: Sequence) -> None:
        text = sequence.job.grammar
        assert text is not None
        sequence.waits.add(_GRAMMAR)
        if grammar := self._cache.get(text):
            self._aside(sequence, partial(self._make_guide, sequence, grammar))
        elif text in self._compiling:
            self._compiling[text].append(sequence)
        else:
            waiting = self._compiling[text] = [sequence]
            threads = self._small if len(text) <= SMALL_GRAMMAR_CHARACTERS else self._large
            threads.submit(sequence.job.tenant, len(text), partial(self._compile, text, waiting))

    def follow(self, sequence: Sequence, tokens: list[int]) -> None:
        guide = sequence.matcher
        assert guide
        if guide.seconds > SLOW_SECONDS or self._spent > STEP_SECONDS:
            self._aside(sequence, partial(guide.follow, tokens))
            return
        if not self._spent:
            self._engine.call_soon(self._begin_step)
        began = time.thread_time()
        try:
            guide.follow(tokens)
        except BatonError as error:
            self._fail([sequence], str(error))
        else:
            if not guide.allowed:
                self._aside(sequence, partial(guide.follow, []))
        self._spent += time.thread_time() - began

    def _begin_step(self) -> None:
        self._spent = 0.0

    def _loaded_tokenizer(self) -> LLTokenizer:
        with self._loading:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
            return self._tokenizer

    def _compile(self, text: str, waiting: list[Sequence]) -> None:
        grammar, seconds = None, 0.0
        if not all(sequence.ended for sequence in waiting):
            with self._failing(waiting):
                tokenizer = self._loaded_tokenizer()
                with self._time_limit(waiting):
                    began = time.thread_time()
                    grammar, seconds = CompiledGrammar(text, tokenizer), time.thread_time() - began
        self._engine.call_soon(self._compiled, text, grammar, seconds)

    def _compiled(self, text: str, grammar: CompiledGrammar | None, seconds: float) -> None:
        """If compiling failed or was skipped, compile again for the sequences that joined afterwards."""
        if grammar:
            self._cache.put(text, grammar, seconds)
        for sequence in self._compiling.pop(text):
            if not sequence.ended:
                self.start(sequence)

    def _make_guide(self, sequence: Sequence, grammar: CompiledGrammar) -> None:
        guide = GrammarMatcher(grammar, self._vocab_size, sequence.job.end_tokens)
        with self._time_limit([sequence]):
            guide.start(sequence.job.choices[sequence.choice])
        sequence.matcher = guide

    def _aside(self, sequence: Sequence, work: Callable[[], None]) -> None:
        sequence.waits.add(_GRAMMAR)
        self._submit(sequence, work)

    def _submit(self, sequence: Sequence, work: Callable[[], None]) -> None:
        seconds = sequence.matcher.seconds if sequence.matcher else 0.0
        self._masks.submit(sequence.job.tenant, seconds, partial(self._run, sequence, work))

    def _run(self, sequence: Sequence, work: Callable[[], None]) -> None:
        if sequence.ended:
            return
        with self._failing([sequence]):
            work()
            assert sequence.matcher
            if sequence.matcher.allowed:
                self._engine.call_soon(sequence.waits.remove, _GRAMMAR)
            else:
                self._submit(sequence, partial(sequence.matcher.follow, []))

    @contextmanager
    def _failing(self, sequences: list[Sequence]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a panic in Rust is no Exception, and would leave the jobs waiting
            self._engine.call_soon(self._fail, sequences, str(error))

    @contextmanager
    def _time_limit(self, sequences: list[Sequence]) -> Iterator[None]:
        """A thread cannot be stopped. Its jobs fail on time, and llguidance's own limits end its work."""
        done, deadline = threading.Event(), active_time() + TIME_LIMIT_SECONDS

        def watch() -> None:
            while (left := deadline - active_time()) > 0:
                if done.wait(left):
                    return
            self._engine.call_soon(self._fail, sequences, f"it takes more than {TIME_LIMIT_SECONDS:g} s")

        threading.Thread(target=watch, name="grammar-timer", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _fail(self, sequences: list[Sequence], reason: str) -> None:
        failure = Failed("invalid_request", f"The grammar cannot be followed: {reason}")
        for sequence in sequences:
            self._engine.scheduler.fail(sequence, failure)
