"""Each bug is an edit to the source of one real function. The simulator must catch it within the seeds that CI runs."""

import inspect
import random
import sys
import textwrap

import pytest

from baton.api.http.caller import Caller
from baton.engine.executor.input_batch import InputBatch
from baton.engine.kv_cache.page_pool import PagePool
from baton.engine.kv_cache.state_pool import StatePool
from baton.engine.kv_cache.tiers.load import ChunkLoad
from baton.engine.kv_cache.tiers.prefetch import Prefetch, PrefetchHooks
from baton.engine.kv_cache.tiers.writer import TierWriter
from baton.engine.lora.slots import LoRASlotGate
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.transfer.receiver import KVReceiver
from baton.transfer.sender import KVSender
from baton.worker.core.admin import AdminHandler
from baton.worker.core.engine_core import EngineCore
from baton.worker.core.lora import LoRARefCounter
from baton.worker.frontend.health import HealthMonitor
from baton_decode.connector import DecodeConnector
from baton_prefill.connector import PrefillConnector
from baton_router.dispatch.dispatcher import Dispatcher
from baton_router.dispatch.moves import StreamMover
from baton_router.policy.elastic import RoleBalancer
from baton_router.workers.state import WorkerState
from baton_sim.trials.scenario import generate_scenario
from baton_sim.trials.trial import SHIFTING_SEEDS, TrialFailed, run_trial
from tests.sim.test_trials import SEEDS

LATE_WRITE = "wrote to page .* which has it back"
WRONG_KV = "a step reads page|while a WRITE read it"
WRONG_STATE = "reads the state in slot"
FOREIGN_KV = "reads KV of KVProvenance"

BUGS = {
    "decode frees pages on a timer": (
        KVReceiver._quarantine,
        "transfer.state = _State.QUARANTINED",
        "transfer.state, transfer.due = _State.SETTLING, self._last_tick + 10",
        LATE_WRITE,
    ),
    "decode waits no longer for a prefill that died after a silence": (
        KVReceiver.sender_gone,
        "max(now + SETTLE_SECONDS, transfer.late_writes_until)",
        "now + SETTLE_SECONDS",
        LATE_WRITE,
    ),
    "decode waits for a dead prefill's kernel only after a sign of trouble": (
        KVReceiver.sender_gone,
        " or self._retransmits",
        "",
        LATE_WRITE,
    ),
    "prefill acknowledges an abort with a WRITE in flight": (
        KVSender.abort,
        "self._fail(room, Failed(",
        "self._io.send(name, Aborted(join_id, _STALLED)); self._fail(room, Failed(",
        LATE_WRITE,
    ),
    "prefill commits with a layer missing": (
        KVSender._end_if_done,
        "room.sent_bytes == room.total_bytes",
        "room.total_bytes is not None and room.sent_bytes >= room.total_bytes / self._kv_spec.layers",
        WRONG_KV,
    ),
    "prefill sends a page that is still being filled": (
        PrefillConnector._final_pages,
        "length // self._kv_spec.page_size",
        "self._kv_spec.pages_for(length)",
        WRONG_KV,
    ),
    "prefill reuses a page that is being sent": (
        PrefillConnector._final_pages,
        "    return [\n",
        "    if length == len(sequence.tokens):\n"
        "        self._inbox.call_soon(self._scheduler.pool.release, sequence.block_table)\n"
        "    return [\n",
        WRONG_KV,
    ),
    "decode steps before the commit": (
        DecodeConnector.update_state_after_alloc,
        'self._scheduler.wait(sequence, "remote_kv")',
        "pass",
        "before their room's commit",
    ),
    "a quarantine never ends": (
        DecodeConnector._release,
        "self._scheduler.pool.restore(self._quarantined.pop(join_id))",
        "pass",
        "is not clean",
    ),
    "a quarantined page is also free": (
        PagePool.quarantine,
        "self._quarantined += len(pages)",
        "self._allocator.give_back(pages)",
        "do not add up",
    ),
    "a sliding group frees a page of its window": (
        PagePool._slide,
        "window_start(group.window, computed)",
        "window_start(group.window, computed + 1)",
        "lacks pages of its window",
    ),
    "a sliding group frees nothing": (PagePool.publish, "hashes, computed,", "hashes, 0,", "have left its window"),
    "a prefix hit needs too little of a window": (
        PagePool._kv_hit,
        "hit - index < window",
        "hit - index < window - 1",
        f"{WRONG_KV}|lacks pages of its window",
    ),
    "a failed load leaves a window where the load would have ended": (
        Scheduler.abandon_load,
        "self.pool.rewind(",
        "False and self.pool.rewind(",
        "lacks pages of its window",
    ),
    "a load fills another layer of its group": (
        ChunkLoad._copy,
        "batch.layers.index(layer)",
        "batch.layers[::-1].index(layer)",
        WRONG_KV,
    ),
    "a recurrent state is not rolled forward to the last accepted draft token": (
        StatePool.complete,
        "table.own, saved.slot = saved.slot, table.own",
        "pass",
        WRONG_STATE,
    ),
    "a step updates a cached snapshot in place": (
        StatePool.plan,
        "{end: table.own}",
        "{end: table.own if table.source is None else table.source}",
        WRONG_STATE,
    ),
    "a room commits without the recurrent state": (
        DecodeConnector.update_state_after_alloc,
        "sequence.computed < end",
        "any(group.cached_end < end_page for group in groups)",
        WRONG_STATE,
    ),
    "a quarantined state slot is also free": (
        StatePool.quarantine,
        "self._quarantined += len(slots)",
        "self._allocator.give_back(slots)",
        "state slots do not add up",
    ),
    "the router resumes one token early": (
        Dispatcher._start,
        'id=f"{job.id}.{call}"',
        'id=f"{job.id}.{call}", choices=[each[:-1] for each in job.choices]',
        "and should get|got wrong scores",
    ),
    "the router forgets a lost worker's requests": (
        Dispatcher._retry,
        "self._queue.enqueue(request)",
        "pass",
        "never ended",
    ),
    "a tier keeps a copy of pages that were reused meanwhile": (
        TierWriter._copy,
        "not any(entry.evicted for own in entries for entry in own)",
        "True",
        WRONG_KV,
    ),
    "a load that was given up goes on writing": (
        Prefetch.finish,
        "self.load.cancel()",
        "pass",
        "a load writes to pages",
    ),
    "a step that ran ahead of a late layer counts": (
        PrefetchHooks.before_layer,
        "segment.discarded = True",
        "continue",
        WRONG_KV,
    ),
    "a window behind draft tokens starts as if they were accepted": (
        InputBatch._select_pages,
        " - segment.unverified",
        "",
        "lacks pages of its window",
    ),
    "a step takes a mask that is still being computed": (
        Sequence.mask_or_discard,
        " or self.waits",
        "",
        "and should get|before its mask was ready",
    ),
    "a step ahead of its mask overwrites the state before it": (
        StatePool.plan,
        "end if tentative else end + 1",
        "end + 1",
        WRONG_STATE,
    ),
    "a block hash leaves out the adapter": (Scheduler.add, ", job.adapter)", ")", FOREIGN_KV),
    "prefixes are not salted with the API key": (Caller.tag_job, "if self.key and", "if False and", FOREIGN_KV),
    "more adapters run than there are slots": (
        LoRASlotGate.holds_back,
        "len(self._busy) < self._slots",
        "len(self._busy) <= self._slots",
        "AssertionError",
    ),
    "a job does not keep an adapter that leaves the list": (
        LoRARefCounter.find,
        "self._in_use.values()",
        "self.available.values()",
        "StopIteration",
    ),
    "new weights keep the old ones' block hashes": (
        EngineCore.resume,
        "self.scheduler.root_hash = root",
        "pass",
        FOREIGN_KV,
    ),
    "a released pool still counts its pages as cached": (
        AdminHandler._apply,
        "self._engine.flush_cache()",
        "pass",
        WRONG_KV,
    ),
    "memory is released with pages in quarantine": (
        AdminHandler.handle,
        "self._engine.idle",
        "not self._engine.scheduler._live",
        f"{LATE_WRITE}|is not clean",
    ),
    "a worker waits for ever to change, with a page in quarantine for good": (
        HealthMonitor.observe,
        "0 if change_waits else ",
        "",
        "never takes the change",
    ),
}

MOVE_BUGS = {
    "a stream is lent under `always`": (RoleBalancer.tick, "self._policy.lends", "True", "under `always`"),
    "a moved stream is routed like a new request": (
        Dispatcher._finish_move,
        "self._start(request, pair, now, placement)",
        "self._start(request, WorkerPair(pair.prefill, None), now)",
        "bounces",
    ),
    "a copy lands under other block hashes": (
        StreamMover._copy,
        "_copy_of(job, choice, call)",
        '_copy_of(structs.replace(job, cache_salt="other"), choice, call)',
        "prefill.* computes job .*copy",
    ),
    "a move leaves the KV behind": (
        Dispatcher._finish_move,
        "    try:\n",
        '    request.job.cache_salt, placement = "other", PrefillPlacement(False)\n    try:\n',
        "decode.* computes job .* tokens had KV",
    ),
    "the old worker's tokens count after a move": (
        Dispatcher._end_attempt,
        "attempt.decode.close_call(attempt.call)",
        'cause == "move" or attempt.decode.close_call(attempt.call)',
        "and should get|got wrong scores",
    ),
    "a copy stays open on its workers": (
        WorkerState.close_copy,
        "self.sender.send(CloseCall(call))",
        "pass",
        "not clean",
    ),
    "a move keeps its slots on decode": (
        StreamMover.end,
        "move.target.incoming_choices -= move.choices",
        "pass",
        "still counts a move",
    ),
    "the old worker keeps the pages of a copy": (
        PrefillConnector._release,
        "self._scheduler.drop_hold(self._transfers.pop(number).sequence)",
        'if ".copy" not in (it := self._transfers.pop(number).sequence).job.id: self._scheduler.drop_hold(it)',
        "is not clean",
    ),
}


def over_nixls_tcp(scenario):
    return scenario.configs["decode"][0].transport == "nixl over tcp" and scenario.configs["prefill"]


# To save time, a rare bug is looked for only in the seeds that have its feature.
NEEDS = {
    KVReceiver._quarantine: over_nixls_tcp,
    KVReceiver.sender_gone: over_nixls_tcp,
    **dict.fromkeys(
        [StatePool.complete, StatePool.plan, StatePool.quarantine],
        lambda scenario: scenario.configs["decode"][0].state_slots,
    ),
    TierWriter._copy: lambda scenario: scenario.configs["decode"][0].shared_tier,
    LoRARefCounter.find: lambda scenario: any(change.name for change in scenario.changes),
    HealthMonitor.observe: lambda scenario: scenario.changes,
    AdminHandler.handle: lambda scenario: scenario.changes,
}


@pytest.mark.parametrize("bug", BUGS | MOVE_BUGS)
@pytest.mark.slow
def test_the_simulator_catches_it_and_names_a_seed_that_replays(monkeypatch, bug):
    function, right, wrong, complaint = (BUGS | MOVE_BUGS)[bug]
    source, module, made = textwrap.dedent(inspect.getsource(function)), sys.modules[function.__module__], {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), made)
    owner, name = function.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, made[name])

    with pytest.raises(TrialFailed, match=complaint) as first:
        for seed in range(SEEDS) if bug in BUGS else SHIFTING_SEEDS:
            if NEEDS.get(function, bool)(generate_scenario(random.Random(seed))):
                run_trial(seed)
    with pytest.raises(TrialFailed) as again:
        run_trial(first.value.seed)

    assert str(again.value) == str(first.value)
    assert str(first.value).endswith(f"--replay {seed}")
