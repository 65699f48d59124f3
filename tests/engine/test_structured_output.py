"""The scheduler with real grammars and a real tokenizer, over the runner whose "KV" is the tokens themselves."""

import json
import threading
from functools import partial
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton.engine.structured_output import forced_tokens, manager
from baton.engine.structured_output import matcher as matcher_module
from baton.engine.structured_output.forced_tokens import CompiledGrammar, JumpForwardMatcher
from baton.engine.structured_output.manager import StructuredOutputManager
from baton.engine.structured_output.matcher import MAX_JUMP_TOKENS, GrammarMatcher
from baton.protocol.job import Failed, SamplingParams, Tokens
from baton.store.weights.checkpoint import read_checkpoint
from baton.utils.errors import BatonError
from tests.support.scheduling import Bench, allowed_token, answer
from tests.support.schemas import random_schema
from tests.support.structured_output import run_until_idle, tokenizer_of

ENDS = [0, 2]
PROMPT = [1, 2, 3, 1, 2]
VOCAB_SIZE = 49200
FIELDS = {
    "customer_identifier": {"type": "integer", "minimum": 0, "maximum": 999},
    "preferred language": {"enum": ["English 🇬🇧", "Englisch", "日本語"]},
    "note": {"type": "string", "maxLength": 6},
    "has_an_active_subscription": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})


def lark(rules):
    return LLMatcher.grammar_from_lark(f"start: {rules}")


@pytest.fixture(scope="module")
def tokenizer(smollm):
    """Like Qwen's, it normalises text, has two end tokens and a tag that is not marked special, and is padded."""
    files = read_checkpoint(smollm).files
    changed = Tokenizer.from_str(json.dumps(json.loads(files["tokenizer.json"]) | {"normalizer": {"type": "NFC"}}))
    changed.add_tokens(["<tool_call>"])
    return tokenizer_of(smollm, files={"tokenizer.json": changed.to_str()}, end_tokens=ENDS, vocab_size=VOCAB_SIZE)


@pytest.fixture(autouse=True)
def _unhurried(monkeypatch):
    monkeypatch.setattr(matcher_module, "_LOOK_AHEAD_SECONDS", 60)


class GuidedBench(Bench):
    def __init__(self, tokenizer, **options):
        grammars = partial(StructuredOutputManager, load_tokenizer=lambda: tokenizer, vocab_size=tokenizer.vocab_size)
        super().__init__(grammars=grammars, **{"batch": 64} | options)

    def await_mask(self):
        self.inbox.get(timeout=60)()
        self.scheduler.poll_grammars()

    def guided(self, grammar=GRAMMAR, max_tokens=100, **fields):
        return self.add(PROMPT, max_tokens, grammar=grammar, **{"end_tokens": ENDS} | fields)

    def finish(self):
        run_until_idle(self.engine)
        assert not self.scheduler.load().pages.in_use
        return self

    def forced(self, sequence):
        return sum(event.jumped for event in self.of(sequence, Tokens))


def token_by_token(tokenizer, choice=0):
    """llguidance alone."""
    matcher, tokens = LLMatcher(tokenizer, GRAMMAR), []
    while not tokens or tokens[-1] not in ENDS:
        tokens.append(allowed_token(PROMPT + tokens, choice, matcher.compute_bitmask()))
        assert matcher.consume_token(tokens[-1])
    return tokens


def text_of(tokenizer, grammar, **fields):
    bench = GuidedBench(tokenizer)
    sequence = bench.guided(grammar, **fields)
    assert bench.finish().of(sequence, Tokens)[-1].finish == "stop", bench.events[-1]
    return tokenizer.decode_str(bench.tokens(sequence)[:-1])


def test_forced_text_takes_one_step_and_no_position_is_computed_twice(tokenizer):
    bench = GuidedBench(tokenizer)
    sequence = bench.guided()
    tokens, load = bench.finish().tokens(sequence), bench.scheduler.load()
    assert tokens == token_by_token(tokenizer) and list(json.loads(tokenizer.decode_str(tokens[:-1]))) == list(FIELDS)
    assert len(bench.runner.plans) == len(tokens) - load.jumped_tokens < len(tokens) / 2
    assert load.jumped_tokens <= bench.forced(sequence) < len(tokens)
    computed = sum(len(segment.tokens) for plan in bench.runner.plans for segment in plan.segments)
    assert computed == len(PROMPT) + len(tokens) - 1


def test_with_overlap_every_step_is_launched_before_its_mask_and_jumps_still_save_steps(tokenizer, monkeypatch):
    monkeypatch.setattr(manager, "SLOW_SECONDS", 60)
    monkeypatch.setattr(manager, "STEP_SECONDS", 60)
    bench = GuidedBench(tokenizer, overlap=True)
    sequence = bench.guided()
    tokens, plans = bench.finish().tokens(sequence), bench.runner.plans
    assert tokens == token_by_token(tokenizer)
    assert bench.runner.idle_launches == 1 and all(plan.masks_pending for plan in plans[1:])
    # One step was launched behind the last token.
    assert len(plans) - 1 == len(tokens) - bench.scheduler.load().jumped_tokens < 0.7 * len(tokens)


def test_with_overlap_a_late_mask_holds_up_only_its_own_sequence(tokenizer, monkeypatch):
    released, follow = threading.Event(), GrammarMatcher.follow
    monkeypatch.setattr(manager, "SLOW_SECONDS", -1)
    monkeypatch.setattr(GrammarMatcher, "follow", lambda *given: (released.wait(60), follow(*given)))
    bench = GuidedBench(tokenizer, overlap=True)
    settle(bench, slow := bench.guided(sampling=SamplingParams(presence_penalty=1)))
    free = bench.add(PROMPT, 9)
    while bench.step():
        pass
    assert bench.tokens(free) == answer(free.job) and len(bench.of(slow, Tokens)) == 1
    assert [each.discarded for each in bench.runner.plans[1].segments] == [True, False]
    released.set()
    assert bench.finish().tokens(slow) == token_by_token(tokenizer)


@settings(max_examples=20)
@given(
    pages=st.integers(16, 60),
    batch=st.integers(1, 40),
    overlap=st.booleans(),
    prefix_cache=st.booleans(),
    drafts=st.sampled_from([0, 3]),
    penalty=st.sampled_from([0, 1]),
    slow=st.booleans(),
    state_slots=st.sampled_from([0, 0, 2, 12]),
)
def test_every_choice_is_the_same_however_it_is_scheduled(tokenizer, penalty, slow, **options):
    bench = GuidedBench(tokenizer, **options)
    with mock.patch.object(manager, "SLOW_SECONDS", -1 if slow else 60):
        free = bench.add([3, 2, 1], 40)
        sequence = bench.guided(choices=[[], [], []], logprobs=0, sampling=SamplingParams(presence_penalty=penalty))
        bench.finish()
    room = bench.scheduler.limits.context_tokens - len(PROMPT)
    assert [bench.tokens(sequence, n) for n in range(3)] == [token_by_token(tokenizer, n)[:room] for n in range(3)]
    assert all(len(event.scores) == len(event.tokens) for event in bench.of(sequence, Tokens))
    assert bench.tokens(free) == answer(free.job)


def test_a_retracted_sequence_keeps_its_place_in_the_grammar(tokenizer):
    bench = GuidedBench(tokenizer, pages=45)
    words = [lark(f'/[ab]/ "{word * 140}"') for word in (" cat", " dog")]
    with mock.patch("baton.engine.scheduler.sequence.RESERVED_DECODE_TOKENS", 0):
        sequences = [bench.guided(grammar, 200) for grammar in words]
        while any(sequence.waits for sequence in sequences):
            bench.await_mask()
        bench.finish()
    assert bench.scheduler.retractions
    assert [tokenizer.decode_str(bench.tokens(each)[1:-1]) for each in sequences] == [" cat" * 140, " dog" * 140]
    assert max(len(event.tokens) for event in bench.of(sequences[0], Tokens)) == MAX_JUMP_TOKENS + 1


@pytest.mark.parametrize("overlap", [False, True])
def test_an_answer_can_be_cut_and_resumed_after_any_token(tokenizer, overlap):
    whole, bench = token_by_token(tokenizer), GuidedBench(tokenizer, overlap=overlap)
    uncut = bench.guided()
    for cut in range(1, len(whole)):
        first, rest = bench.guided(max_tokens=cut), bench.guided(choices=[whole[:cut]])
        bench.finish()
        assert (bench.tokens(first), bench.tokens(rest)) == (whole[:cut], whole[cut:])
        assert [bench.of(each, Tokens)[-1].finish for each in (first, rest)] == ["length", "stop"]
        assert bench.forced(first) + bench.forced(rest) == bench.forced(uncut)


def test_the_context_cuts_a_jump(tokenizer):
    bench = GuidedBench(tokenizer, pages=4)
    sequence = bench.guided(lark(f'"{" cat" * 30}"'))
    assert [(len(event.tokens), event.finish) for event in bench.finish().of(sequence, Tokens)] == [
        (1, None),
        (10, "length"),
    ]


def test_a_stop_token_cuts_a_jump(tokenizer):
    stops = [*ENDS, *tokenizer.tokenize_str(" four")]
    assert text_of(tokenizer, lark('"one two three four five six"'), end_tokens=stops) == "one two three"


def test_ignore_eos_holds_until_the_grammar_is_complete(tokenizer):
    grammar = lark("/(7;){0,20}/")
    assert len(text_of(tokenizer, grammar)) < 40
    assert text_of(tokenizer, grammar, end_tokens=[]) == "7;" * 20


@pytest.mark.parametrize("text", ["", "a <tool_call> and <|im_end|>.", "cafe\u0301 \u212b", "👩‍👩‍👧 \x00"])
def test_forced_text_stays_text(tokenizer, text):
    assert text_of(tokenizer, lark(json.dumps(text, ensure_ascii=False))) == text


def test_a_grammar_may_name_special_tokens(tokenizer):
    bench = GuidedBench(tokenizer)
    sequence = bench.guided(lark('<tool_call> "a" <[1]> <|im_end|>'))
    assert bench.finish().tokens(sequence) == [49152, *tokenizer.tokenize_str("a"), 1, 2]


def test_a_tokenizer_that_adds_a_space_in_front_does_not_add_it_to_forced_text(smollm):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "▁ab"]
    model = models.BPE({piece: n for n, piece in enumerate(pieces)}, [("a", "b"), ("▁", "ab")], byte_fallback=True)
    source = Tokenizer(model)
    source.pre_tokenizer, source.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    files = {"tokenizer.json": source.to_str(), "tokenizer_config.json": '{"tokenizer_class": "LlamaTokenizer"}'}
    tokenizer = tokenizer_of(smollm, files=files, end_tokens=ENDS, vocab_size=len(pieces))
    bench = GuidedBench(tokenizer)
    sequence = bench.guided(lark('"ab ab!"'))
    assert [pieces[token] for token in bench.finish().tokens(sequence)[:-1]] == ["ab", "▁ab", "<0x21>"]


def test_a_tokenizer_that_llguidance_cannot_read_is_refused(smollm):
    files = {"tokenizer.json": Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).to_str()}
    with pytest.raises(BatonError, match="cannot read this model's tokenizer"):
        tokenizer_of(smollm, files=files)


@pytest.mark.parametrize(
    ("grammar", "emitted", "reason"),
    [
        ("{", [], "Expecting property name"),
        (lark("<nope>"), [], "unknown special token"),
        (lark('"a"'), [100], "doesn't satisfy"),
        (lark('/[0-9]/ endless\nendless: "a" endless'), [], "forces more than"),
        (lark(f'/[01]/ text{{200}}\ntext: "{"hello world " * 20}"'), [], "forces more than"),
    ],
)
def test_a_grammar_that_fails_ends_only_its_job(tokenizer, grammar, emitted, reason):
    bench = GuidedBench(tokenizer)
    bad, good = bench.guided(grammar, choices=[emitted, emitted]), bench.guided()
    [failure] = bench.finish().of(bad, Failed)
    assert failure.code == "invalid_request" and reason in failure.message
    assert [event for name, event in bench.events if name == bad.job.id][-1] is failure
    assert bench.tokens(good) == token_by_token(tokenizer)


def test_a_slow_grammar_holds_up_nobody_and_fails_on_time(tokenizer, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(manager, "TIME_LIMIT_SECONDS", 0.05)
    monkeypatch.setattr(GrammarMatcher, "start", lambda *_: released.wait(60))
    bench = GuidedBench(tokenizer)
    slow, free = bench.guided(), bench.add(PROMPT, 5)
    bench.finish()
    released.set()
    assert bench.tokens(free) == answer(free.job) and "more than 0.05 s" in bench.of(slow, Failed)[0].message


def test_masks_take_a_bounded_part_of_each_step_and_the_rest_are_found_beside_it(tokenizer, monkeypatch):
    threads, follow = [], GrammarMatcher.follow
    monkeypatch.setattr(manager, "STEP_SECONDS", 0)
    monkeypatch.setattr(
        GrammarMatcher, "follow", lambda *given: (threads.append(threading.current_thread()), follow(*given))
    )
    bench = GuidedBench(tokenizer)
    monkeypatch.setattr(manager, "SLOW_SECONDS", 60)
    sequences = [bench.guided() for _ in range(3)]
    for steps in 1, 2:
        while any(sequence.waits for sequence in sequences):
            bench.await_mask()
        bench.step()
        assert threads.count(threading.current_thread()) == steps
        assert [bool(sequence.waits) for sequence in sequences] == [False, True, True]
    bench.finish()
    assert [bench.tokens(sequence) for sequence in sequences] == [token_by_token(tokenizer)] * 3


def test_a_grammar_is_compiled_once_and_never_for_prefill(tokenizer):
    bench = GuidedBench(tokenizer)
    with mock.patch.object(forced_tokens, "LLMatcher", wraps=LLMatcher) as compiled:
        bench.guided(generate=False)
        bench.guided(max_tokens=0)
        bench.finish()
        assert not compiled.called
        for _ in range(2):
            bench.guided(choices=[[], []])
            bench.finish()
    assert compiled.call_count == 1


def test_a_job_may_end_while_its_grammar_compiles(tokenizer):
    bench = GuidedBench(tokenizer)
    cancelled, other = bench.guided("{"), bench.guided(choices=[[], []])
    bench.scheduler.end(cancelled)
    bench.scheduler.end_choice(other, 0)
    assert not bench.finish().of(cancelled, object)
    assert (bench.tokens(other, 0), bench.tokens(other, 1)) == ([], token_by_token(tokenizer, 1))


def settle(bench, sequence):
    while sequence.waits and not sequence.ended:
        bench.await_mask()


@pytest.mark.parametrize("seed", range(8))
def test_masks_are_those_of_llguidance_when_it_forces_text_itself(tokenizer, seed):
    grammar = LLMatcher.grammar_from_json_schema(random_schema(seed), {"whitespace_flexible": False})
    theirs, ours = LLMatcher(tokenizer, grammar), JumpForwardMatcher(CompiledGrammar(grammar, tokenizer))
    tokens = [seed]
    while len(tokens) < 50 and (len(tokens) == 1 or tokens[-1] not in ENDS):
        while (mask := ours.next_mask()) is None:
            pass
        expected = theirs.compute_bitmask()
        if not theirs.validate_tokens([token := allowed_token(tokens, 0, expected)]):  # a special token's name, as text
            token = mask.bit_length() - 1
        else:
            assert mask == int.from_bytes(expected, "little")
        assert theirs.consume_token(token)
        ours.consume(token)
        tokens.append(token)


@pytest.mark.parametrize(
    "rules",
    [
        "/(x{500}){1000}/",
        '/[01]/ a{1000}\na: b{1000}\nb: "hello world"',
        'c /(x{500}){1000}/\nc[max_tokens=1]: "a"',
        "<|im_end|> /(x{500}){1000}/",
    ],
)
def test_llguidance_never_writes_out_more_forced_text_than_the_limit(tokenizer, monkeypatch, rules):
    written = []

    class Watched:
        def __init__(self, matcher):
            self._matcher = matcher

        def __getattr__(self, name):
            return getattr(self._matcher, name)

        def deep_copy(self):
            return Watched(self._matcher.deep_copy())

        def compute_ff_bytes(self):
            written.append(self._matcher.compute_ff_bytes())
            return written[-1]

    monkeypatch.setattr(forced_tokens, "LLMatcher", lambda *given, **more: Watched(LLMatcher(*given, **more)))
    monkeypatch.setattr(matcher_module, "_LOOK_AHEAD_SECONDS", 0.001)
    bench = GuidedBench(tokenizer)
    sequence, plain = bench.guided(lark(rules), 5), bench.guided(lark('"plain"'))
    bench.finish()
    assert b"plain" in written and max(map(len, written)) == len("plain") and bench.tokens(plain)
    assert bench.tokens(sequence) or "forces more than" in bench.of(sequence, Failed)[0].message


def test_forced_text_up_to_the_limit_is_served_however_often_its_probe_is_put_aside(tokenizer, monkeypatch):
    monkeypatch.setattr(matcher_module, "_LOOK_AHEAD_SECONDS", 1e-9)
    bench = GuidedBench(tokenizer)
    sequence = bench.guided(lark(f'/[01]/ "{" cat" * (forced_tokens.MAX_FORCED_BYTES // 4)}"'), 4)
    assert tokenizer.decode_str(bench.finish().tokens(sequence)[1:]) == " cat" * 3


def test_a_grammar_that_cannot_be_rolled_back_is_still_followed(tokenizer):
    assert text_of(tokenizer, lark('"one two " end\nend[max_tokens=9]: "three"')) == "one two three"


def test_large_grammars_hold_up_no_small_or_compiled_one_and_keys_take_turns(tokenizer, monkeypatch):
    def large(name):
        return lark(f'"{name}"' + " " * manager.SMALL_GRAMMAR_CHARACTERS)

    def held(text, tokenizer):
        if len(text) > manager.SMALL_GRAMMAR_CHARACTERS:
            order.append(text.split('"')[1])
            release.wait(60)
        return CompiledGrammar(text, tokenizer)

    bench, order, release = GuidedBench(tokenizer), [], threading.Event()
    settle(bench, bench.guided(large("known")))
    monkeypatch.setattr(manager, "CompiledGrammar", held)
    flood = [bench.guided(large(f"flood{number}"), tenant="flooder") for number in range(6)]
    other = bench.guided(large("from another key"), tenant="other")
    for grammar in (lark('"small"'), large("known")):
        settle(bench, sequence := bench.guided(grammar, tenant="flooder"))
        assert sequence.matcher and not any(each.matcher for each in flood)
    release.set()
    assert bench.finish().tokens(other) and order.index("from another key") <= 2


def test_the_cache_gives_up_its_costliest_grammars_first():
    cache = manager._Cache()
    for name, share in [("small", 0.01), ("first", 0.6), ("second", 0.3), ("third", 0.5)]:
        cache.put(name, name, share * manager.MAX_CACHED_COMPILE_SECONDS)
    assert [cache.get(name) for name in ("small", "first", "second", "third")] == ["small", None, "second", "third"]
