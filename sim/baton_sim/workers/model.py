"""A model that takes simulated time, and checks every page that it reads."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

from baton.engine.executor.input_batch import BatchSegment, InputBatch, take_masks
from baton.engine.kv_cache.tiers.prefetch import PrefetchHooks
from baton.engine.plan import PENDING, LayerHooks, StepPlan, StepResult
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Job, LogprobEntry
from baton.protocol.kv_cache_spec import KVCacheSpec
from baton.protocol.step_cost import StepCostModel
from baton_sim.workers.grammar import allowed_after, restrict
from baton_sim.workers.memory import GARBAGE, CheckedPool, InvariantViolation, KVProvenance, Tokens

VOCABULARY = 6  # few enough for prompts to share prefixes, and for draft tokens to be accepted


def next_token(context: Tokens, seed: int, choice: int) -> int:
    return hash((context, seed, choice)) % VOCABULARY


def logprob_of(tokens: Tokens) -> LogprobEntry:
    """The logprob of the last token."""
    return LogprobEntry(-(hash(tokens) % 1000), [])


def reference(job: Job, choice: int) -> Iterator[int]:
    """The tokens that an undisturbed worker would give."""
    context = tuple(job.prompt)
    for _ in range(job.max_tokens):
        token = next_token(context, job.sampling.seed, choice)
        yield (token := restrict(token, allowed_after(context[len(job.prompt) :])) if job.grammar else token)
        if token in job.end_tokens:
            return
        context += (token,)


class CheckedModel:
    """A StepRunner. A step runs only when its result is asked for, as late as a GPU might."""

    def __init__(
        self,
        pool: CheckedPool,
        kv_spec: KVCacheSpec,
        step_cost: StepCostModel,
        weights: str,
        fill_slots: Callable[[list[str]], None],
        tally: Counter[str],
        on_first_step: Callable[[Job, int, int], None],
    ) -> None:
        """`on_first_step` gets a sequence's job and choice, and the first position that is computed for it here."""
        self.now = 0.0  # of the engine's thread, which is ahead of the clock by what it has computed
        self.weights: str | None = weights  # their fingerprint, unless they are released
        self._fill_slots, self._tally = fill_slots, tally
        self._pool, self._on_first_step = pool, on_first_step
        self._kv_spec, self._groups, self._places = kv_spec, kv_spec.groups, kv_spec.places
        self._step_cost = step_cost
        self._batch = InputBatch(kv_spec.page_size, [group.window for group in kv_spec.groups])
        self._wanted: dict[int, KVProvenance] = {}  # by sequence
        self._prompts: dict[int, Tokens] = {}  # likewise
        self._unstepped: dict[int, tuple[Job, int]] = {}  # likewise
        self._kept: dict[int, tuple[int, int]] = {}  # by sequence, of the last step: see `_kept`
        self._last_step: Callable[[], object] = lambda: None

    # As an AdmissionGate, which is how it learns each sequence's job

    def gate(self, running: Iterable[Sequence]) -> "CheckedModel":
        return self

    def holds_back(self, sequence: Sequence) -> bool:
        return False

    def add(self, sequence: Sequence) -> None:
        job = sequence.job
        if sequence.number not in self._wanted:
            self._unstepped[sequence.number] = job, sequence.choice
        self._wanted[sequence.number] = KVProvenance(job.fingerprint, job.adapter, job.tenant, job.cache_salt)
        self._prompts[sequence.number] = tuple(job.prompt)

    # As a StepRunner

    def launch(self, plan: StepPlan, hooks: LayerHooks | None = None) -> Callable[[], StepResult]:
        segments = self._batch.update(plan)
        for segment in segments:
            if first := self._unstepped.pop(segment.sequence, None):
                self._on_first_step(*first, segment.start)
        self._fill_slots(list(dict.fromkeys(each.params.adapter for each in segments if each.params.adapter)))
        forward = cache(partial(self._forward, plan, segments, hooks))
        step = cache(lambda: self._sample_all(plan, *forward()))
        if isinstance(hooks, PrefetchHooks):  # whose effects belong to the launch
            if not plan.awaits_kv:
                raise InvariantViolation("a step that waits for a load does not say so, and may run as a graph")
            self._last_step()
            forward()
        self._last_step = step
        return step

    def _forward(
        self, plan: StepPlan, segments: list[BatchSegment], hooks: LayerHooks | None
    ) -> tuple[list[BatchSegment], dict[int, Tokens]]:
        """Returns the segments at their true positions, and all the tokens of each sequence."""
        tokens = sum(len(segment.tokens) for segment in plan.segments)
        seconds = self._step_cost.step_seconds + (tokens - 1) * self._step_cost.token_seconds
        contexts: dict[int, Tokens] = {}
        segments = [self._corrected(each) if each.unverified else each for each in segments]
        for layer in range(self._kv_spec.layers):
            if hooks:
                hooks.before_layer(layer)
            for segment, planned in zip(segments, plan.segments, strict=True):
                # The hook may have set it. A segment that is discarded for a late mask still has good KV.
                segment.discarded = planned.discarded and segment.tokens[0] != PENDING
                if not layer:
                    contexts[segment.sequence] = self._begin(segment)
                self._compute(segment, layer, contexts[segment.sequence])
            self.now += seconds / self._kv_spec.layers
            if hooks:
                hooks.after_layer(layer, lambda: None)
        for layer in range(self._kv_spec.state.layers if self._kv_spec.state else 0):
            for segment in segments:
                self._recur(segment, layer, contexts[segment.sequence])
            if hooks:
                hooks.after_state(layer, lambda: None)
        return segments, contexts

    def _corrected(self, segment: BatchSegment) -> BatchSegment:
        rejected = self._kept[segment.sequence][1]
        self._tally["steps behind rejected drafts" if rejected else "steps behind accepted drafts"] += 1
        return self._batch.corrected(segment, rejected)

    def _sample_all(self, plan: StepPlan, segments: list[BatchSegment], contexts: dict[int, Tokens]) -> StepResult:
        if plan.masks_pending:
            self._tally["late masks" if take_masks(plan, segments) else "masks behind a forward pass"] += 1
            ahead = [each for each in segments if each.tokens[0] == PENDING]
            self._tally["jumps behind a step"] += any(each.allowed and each.drafts for each in ahead)
        result = StepResult([])
        for segment in segments:
            _sample(segment, contexts[segment.sequence], result)
        self._kept = {it.sequence: _kept(it, own) for it, own in zip(segments, result.tokens, strict=True) if own}
        return result

    def _begin(self, segment: BatchSegment) -> Tokens:
        """Return the tokens that its earlier positions' KV stands for, and then its own."""
        pool, start, wanted = self._pool, segment.start, self._wanted[segment.sequence]
        if (self.weights, segment.params.adapter) != wanted[:2]:
            raise InvariantViolation(
                f"a step for {wanted} has the weights {self.weights} and the adapter {segment.params.adapter!r}"
            )
        if pool.released:
            raise InvariantViolation("a step uses a pool that is released")
        if not all(map(pool.lent.keys().isdisjoint, segment.pages)):
            raise InvariantViolation(f"a step uses pages {segment.pages} before their room's commit")
        earlier: Tokens = ()
        if start and not segment.discarded:
            pages = self._pages(segment, self._places[0][0])  # Only the first layer is sure to have been loaded.
            earlier = pool.contents[pages[(start - 1) // self._kv_spec.page_size]][2][:start]
            prompt = self._prompts[segment.sequence][:start]
            if len(earlier) < start or earlier[: len(prompt)] != prompt:
                raise InvariantViolation(f"a step reads pages {segment.pages}, which hold {earlier} of {start} tokens")
        first, *others = segment.tokens
        return (*earlier, self._kept[segment.sequence][0] if first == PENDING else first, *others)

    def _pages(self, segment: BatchSegment, group: int) -> dict[int, int]:
        """A group's pages by index. They must cover the window of the segment's first token."""
        pages, window = segment.pages[group], self._groups[group].window
        first = self._kv_spec.pages_for(segment.start + len(segment.tokens)) - len(pages)
        if not 0 <= first * self._kv_spec.page_size <= (max(0, segment.start - window + 1) if window else 0):
            raise InvariantViolation(f"a step at {segment.start} lacks pages of its window: group {group} has {pages}")
        return dict(enumerate(pages, first))

    def _compute(self, segment: BatchSegment, layer: int, context: Tokens) -> None:
        """In one layer, read the earlier positions' KV and write the segment's."""
        contents, size, start = self._pool.contents, self._kv_spec.page_size, segment.start
        wanted, (group, pool_layer) = self._wanted[segment.sequence], self._places[layer]
        for index, page in self._pages(segment, group).items():
            first, end, slot = index * size, (index + 1) * size, pool_layer * self._pool.pages + page
            if first < start and not segment.discarded:
                (origin, held_layer, held), known = contents[slot], min(start, end)
                if held[:known] != context[:known]:
                    raise InvariantViolation(f"a step reads page {page}, which holds {held} and not {context[:known]}")
                if origin != wanted:
                    raise InvariantViolation(f"a step for {wanted} reads KV of {origin}")
                if held_layer != layer:
                    raise InvariantViolation(f"a step reads page {page} in layer {layer}, and it holds {held_layer}")
            if end > start:
                contents[slot] = GARBAGE if segment.discarded else (wanted, layer, context[:end])

    def _recur(self, segment: BatchSegment, layer: int, context: Tokens) -> None:
        """In one recurrent layer, read the state before the segment and write the states that it asks for."""
        assert segment.state
        pool, wanted, source = self._pool, self._wanted[segment.sequence], segment.state.source
        first = pool.first_state + layer * pool.slots
        held = (wanted, layer, ()) if source is None else pool.contents[first + source]
        if held != (wanted, layer, context[: segment.start]):
            raise InvariantViolation(f"a step at {segment.start} reads the state in slot {source}, which is {held}")
        for row, slot in segment.state.targets:
            if pool.pages + slot in pool.lent:
                raise InvariantViolation(f"a step writes to state slot {slot} before its room's commit")
            pool.contents[first + slot] = wanted, layer, context[: segment.start + row + 1]


def _kept(segment: BatchSegment, sampled: list[int]) -> tuple[int, int]:
    """The last token that its sequence keeps, and how many of its draft tokens are rejected."""
    drafts = segment.tokens[len(segment.tokens) - segment.drafts :]
    accepted = next((at for at, draft in enumerate(drafts) if draft != sampled[at]), len(drafts))
    return sampled[accepted], len(drafts) - accepted


def _sample(segment: BatchSegment, context: Tokens, result: StepResult) -> None:
    params, tokens = segment.params, list[int]()
    for length in range(len(context) - segment.drafts, len(context) + segment.samples):
        token = next_token(context[:length], params.sampling.seed, params.choice)
        tokens.append(restrict(token, segment.allowed[len(tokens)]) if segment.allowed else token)
        if params.top_logprobs is not None:
            result.logprobs.setdefault(segment.sequence, []).append(logprob_of((*context[:length], tokens[-1])))
    result.tokens.append(tokens)
    if segment.prompt_logprobs:
        prefixes = [(*context[: segment.start + row + 1], token) for row, token in segment.prompt_logprobs]
        result.prompt_logprobs[segment.sequence] = [logprob_of(each) for each in prefixes]
