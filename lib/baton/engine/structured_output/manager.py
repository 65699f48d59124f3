"""Compiles grammars and computes token masks for the scheduler, and keeps the slow ones off the step loop.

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

from baton.engine.loop import CallQueue
from baton.engine.scheduler.sequence import MatcherInterface, Sequence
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
SLOW_SECONDS = 0.02  # A matcher that took this long computes its next mask in a thread.
STEP_SECONDS = 0.05  # So do all others, once the masks after one step have taken this long together.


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

    def __init__(self, inbox: CallQueue, load_tokenizer: Callable[[], LLTokenizer], vocab_size: int) -> None:
        self._inbox = inbox
        self._finished: list[tuple[Sequence, MatcherInterface | Failed]] = []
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
        if grammar := self._cache.get(text):
            self._masks.submit(sequence.job.tenant, 0.0, partial(self._make_matcher, sequence, grammar))
        elif text in self._compiling:
            self._compiling[text].append(sequence)
        else:
            waiting = self._compiling[text] = [sequence]
            threads = self._small if len(text) <= SMALL_GRAMMAR_CHARACTERS else self._large
            threads.submit(sequence.job.tenant, len(text), partial(self._compile, text, waiting))

    def follow(self, sequence: Sequence, tokens: list[int]) -> bool:
        matcher = sequence.matcher
        assert matcher
        if matcher.seconds > SLOW_SECONDS or self._spent > STEP_SECONDS:
            self._follow_in_thread(sequence, matcher, tokens)
            return False
        if not self._spent:
            self._inbox.call_soon(self._begin_step)
        began = time.thread_time()
        try:
            matcher.follow(tokens)
        except BatonError as error:
            self._fail([sequence], str(error))
            return False
        finally:
            self._spent += time.thread_time() - began
        if not matcher.allowed:
            self._follow_in_thread(sequence, matcher, [])
            return False
        return True

    def take_finished(self) -> list[tuple[Sequence, MatcherInterface | Failed]]:
        finished, self._finished = self._finished, []
        return finished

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
        self._inbox.call_soon(self._compiled, text, grammar, seconds)

    def _compiled(self, text: str, grammar: CompiledGrammar | None, seconds: float) -> None:
        """If compiling failed or was skipped, compile again for the sequences that joined afterwards."""
        if grammar:
            self._cache.put(text, grammar, seconds)
        for sequence in self._compiling.pop(text):
            if not sequence.ended:
                self.start(sequence)

    def _make_matcher(self, sequence: Sequence, grammar: CompiledGrammar) -> None:
        if not sequence.ended:
            with self._failing([sequence]):
                matcher = GrammarMatcher(grammar, self._vocab_size, sequence.job.end_tokens)
                with self._time_limit([sequence]):
                    matcher.start(sequence.job.choices[sequence.choice])
                self._finish_mask(sequence, matcher)

    def _follow_in_thread(self, sequence: Sequence, matcher: MatcherInterface, tokens: list[int]) -> None:
        def follow() -> None:
            if not sequence.ended:
                with self._failing([sequence]):
                    matcher.follow(tokens)
                    self._finish_mask(sequence, matcher)

        self._masks.submit(sequence.job.tenant, matcher.seconds, follow)

    def _finish_mask(self, sequence: Sequence, matcher: MatcherInterface) -> None:
        """A matcher that ran out of time has no mask yet. It queues again, so that other tenants get a turn."""
        if matcher.allowed:
            self._inbox.call_soon(lambda: self._finished.append((sequence, matcher)))
        else:
            self._follow_in_thread(sequence, matcher, [])

    @contextmanager
    def _failing(self, sequences: list[Sequence]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # a panic in Rust is no Exception, and would leave the jobs waiting
            self._inbox.call_soon(self._fail, sequences, str(error))

    @contextmanager
    def _time_limit(self, sequences: list[Sequence]) -> Iterator[None]:
        """A thread cannot be stopped. Its jobs fail on time, and llguidance's own limits end its work."""
        done, deadline = threading.Event(), active_time() + TIME_LIMIT_SECONDS

        def watch() -> None:
            while (left := deadline - active_time()) > 0:
                if done.wait(left):
                    return
            self._inbox.call_soon(self._fail, sequences, f"it takes more than {TIME_LIMIT_SECONDS:g} s")

        threading.Thread(target=watch, name="grammar-timer", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _fail(self, sequences: list[Sequence], reason: str) -> None:
        failure = Failed("invalid_request", f"The grammar cannot be followed: {reason}")
        self._finished += [(sequence, failure) for sequence in sequences]
        sequences.clear()  # so that `_compiled` does not start them again
