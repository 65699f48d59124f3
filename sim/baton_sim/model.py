"""A model that takes simulated time, and checks every page that it reads."""

from collections.abc import Callable, Iterator
from functools import partial

from baton.core.job import Job, Score
from baton.core.layout import KVLayout
from baton.core.pace import Pace
from baton.engine.plan import PENDING, LayerHooks, Segment, StepPlan, StepResult
from baton_sim.memory import Content, Violation, WatchedPool

VOCABULARY = 6  # few enough for prompts to share prefixes, and for guesses to be right


def next_token(context: Content, seed: int, choice: int) -> int:
    return hash((context, seed, choice)) % VOCABULARY


def score_of(tokens: Content) -> Score:
    """Of the last one."""
    return Score(-(hash(tokens) % 1000), [])


def reference(job: Job, choice: int) -> Iterator[int]:
    """The tokens that an undisturbed worker would give."""
    context = tuple(job.prompt)
    for _ in range(job.max_tokens):
        yield (token := next_token(context, job.sampling.seed, choice))
        if token in job.end_tokens:
            return
        context += (token,)


class Model:
    """A StepRunner. A step runs only when its result is asked for, as late as a GPU might."""

    def __init__(self, pool: WatchedPool, layout: KVLayout, pace: Pace) -> None:
        self.now = 0.0  # of the engine's thread, which is ahead of the clock by what it has computed
        self._pool = pool
        self._layout = layout
        self._pace = pace
        self._drawn: dict[int, list[int]] = {}  # by the last step

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        return partial(self._run, plan, hooks)

    def _run(self, plan: StepPlan, hooks: LayerHooks | None) -> StepResult:
        result, tokens = StepResult([]), 0
        for segment in plan.segments:
            _answer(segment, self._compute(segment), result)
            tokens += len(segment.tokens)
        self._drawn = {segment.sequence: drawn for segment, drawn in zip(plan.segments, result.tokens, strict=True)}
        seconds = self._pace.step_seconds + (tokens - 1) * self._pace.token_seconds
        for layer in range(self._layout.layers):
            self.now += seconds / self._layout.layers
            if hooks:
                hooks.after_layer(layer, lambda: None)
        return result

    def _compute(self, segment: Segment) -> Content:
        """Read the earlier positions' KV and write the segment's. Return the tokens that all of it stands for."""
        pool, size, start = self._pool, self._layout.page_size, segment.start
        if not pool.lent.keys().isdisjoint(segment.pages):
            raise Violation(f"a step uses pages {segment.pages} before their room's commit")
        earlier = pool.contents[segment.pages[(start - 1) // size]][:start] if start else ()
        context = earlier + tuple(self._drawn[segment.sequence] if segment.tokens == [PENDING] else segment.tokens)
        for index, page in enumerate(segment.pages):
            first, end = index * size, (index + 1) * size
            known = min(start, end)
            for slot in range(page, len(pool.contents), pool.pages):
                if first < start and (len(earlier) < start or pool.contents[slot][:known] != earlier[:known]):
                    raise Violation(f"a step reads page {page}, which holds {pool.contents[slot]} and not {earlier}")
                if end > start:
                    pool.contents[slot] = context[:end]
        return context


def _answer(segment: Segment, context: Content, result: StepResult) -> None:
    tokens = []
    for length, draw in enumerate(segment.draws(), len(context) - segment.drafts):
        tokens.append(next_token(context[:length], draw.sampling.seed, draw.choice))
        if segment.alternatives is not None:
            result.scores.setdefault(segment.sequence, []).append(score_of((*context[:length], tokens[-1])))
    result.tokens.append(tokens)
    if segment.scored:
        scored = [(*context[: segment.start + row + 1], token) for row, token in segment.scored]
        result.prompt_scores[segment.sequence] = [score_of(each) for each in scored]
