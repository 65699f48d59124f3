"""Each bug is an edit to the source of one real function. The simulator must catch it within the seeds that CI runs."""

import inspect
import random
import sys
import textwrap

import pytest

from baton.api.caller import CallerBackend
from baton.engine.adapters.slots import SlotGate
from baton.engine.pages import PagePool
from baton.engine.scheduler import Scheduler
from baton.engine.tiers.filling import BehindLoads, Filling
from baton.engine.tiers.writer import Writer
from baton.transfer.guest import RoomGuest
from baton.transfer.host import RoomHost
from baton.worker.adapters import AdaptedRole
from baton.worker.health import Health
from baton.worker.paged_holder import PagedHolder
from baton.worker.steward import Steward
from baton_decode.role import DecodeRole
from baton_prefill.role import PrefillRole
from baton_router.dispatcher import Dispatcher
from baton_sim.scenario import draw_scenario
from baton_sim.trial import TrialFailed, run_trial
from tests.sim.test_trials import SEEDS

LATE_WRITE = "wrote to page .* which has it back"
WRONG_KV = "a step reads page|while a WRITE read it"
FOREIGN_KV = "reads KV of Origin"

BUGS = {
    "decode frees pages on a timer": (
        RoomGuest._quarantine,
        "visit.state = _State.QUARANTINED",
        "visit.state, visit.due = _State.SETTLING, self._ran + 10",
        LATE_WRITE,
    ),
    "decode waits no longer for a prefill that died after a silence": (
        RoomGuest.host_gone,
        "max(now + SETTLE_SECONDS, visit.stragglers_until)",
        "now + SETTLE_SECONDS",
        LATE_WRITE,
    ),
    "decode waits for a dead prefill's kernel only after a sign of trouble": (
        RoomGuest.host_gone,
        " or self._retransmits",
        "",
        LATE_WRITE,
    ),
    "prefill acknowledges an abort with a WRITE in flight": (
        RoomHost.abort,
        "self._fail(room, Failed(",
        "self._effects.send(name, Aborted(ticket, _STALLED)); self._fail(room, Failed(",
        LATE_WRITE,
    ),
    "prefill commits with a layer missing": (
        RoomHost._settle,
        "== len(room.guest[1].pages) * self._identity.layout.page_bytes",
        ">= len(room.guest[1].pages) * self._identity.layout.layer_page_bytes",
        WRONG_KV,
    ),
    "prefill sends a page that is still being filled": (
        PrefillRole._final_pages,
        "length // self._layout.page_size",
        "self._layout.pages_for(length)",
        WRONG_KV,
    ),
    "prefill reuses a page that is being sent": (
        PrefillRole._final_pages,
        "    handover.next_page = end\n",
        "    handover.next_page = end\n"
        "    if length == len(sequence.tokens):\n"
        "        self._engine.call_soon(self._engine.scheduler.pool.release, sequence.lease)\n",
        WRONG_KV,
    ),
    "decode steps before the commit": (
        DecodeRole.admitted,
        "sequence.waits.add(_KV)",
        "pass",
        "before their room's commit",
    ),
    "a quarantine never ends": (
        DecodeRole._release,
        "self._scheduler.pool.restore(self._quarantined.pop(ticket))",
        "pass",
        "is not clean",
    ),
    "a quarantined page is also free": (
        PagePool.quarantine,
        "self._quarantined += len(pages)",
        "self._allocator.give_back(pages)",
        "do not add up",
    ),
    "the router resumes one token early": (
        Dispatcher._start,
        'id=f"{job.id}.{call}"',
        'id=f"{job.id}.{call}", choices=[each[:-1] for each in job.choices]',
        "and should get|got wrong scores",
    ),
    "the router forgets a lost worker's requests": (
        Dispatcher._retry,
        "self._enqueue(request)",
        "pass",
        "never ended",
    ),
    "a tier keeps a copy of pages that were reused meanwhile": (
        Writer._copy,
        "not any(node.evicted for node in nodes)",
        "True",
        WRONG_KV,
    ),
    "a load that was given up goes on writing": (
        Filling.settle,
        "self.load.cancel()",
        "pass",
        "a load writes to pages",
    ),
    "a step that ran ahead of a late layer counts": (
        BehindLoads.before_layer,
        "segment.void = True",
        "continue",
        WRONG_KV,
    ),
    "a page's name leaves out the adapter": (Scheduler.add, ", job.adapter)", ")", FOREIGN_KV),
    "prefixes are not salted with the API key": (CallerBackend.generate, "if self._salt:", "if False:", FOREIGN_KV),
    "more adapters run than there are slots": (
        SlotGate.holds_back,
        "len(self._busy) < self._slots",
        "len(self._busy) <= self._slots",
        "AssertionError",
    ),
    "a job does not keep an adapter that leaves the list": (
        AdaptedRole.find,
        "self._held.values()",
        "self._library.by_digest.values()",
        "StopIteration",
    ),
    "new weights keep the old ones' page names": (PagedHolder.serve, "scheduler.root_hash = root", "pass", FOREIGN_KV),
    "a released pool still counts its pages as cached": (PagedHolder.change, "self.flush()", "pass", WRONG_KV),
    "memory is released with pages in quarantine": (
        Steward.do,
        "self._holder.idle",
        "not self._holder._engine.scheduler._live",
        f"{LATE_WRITE}|is not clean",
    ),
    "a worker waits for ever to change, with a page in quarantine for good": (
        Health.observe,
        "0 if change_waits else ",
        "",
        "never takes the change",
    ),
}


def over_nixls_tcp(scenario):
    return scenario.shapes["decode"][0].transport == "nixl over tcp" and scenario.shapes["prefill"]


# To save time, a rare bug is looked for only in the seeds that have its feature.
NEEDS = {
    RoomGuest._quarantine: over_nixls_tcp,
    RoomGuest.host_gone: over_nixls_tcp,
    Writer._copy: lambda scenario: scenario.shapes["decode"][0].shared_tier,
    AdaptedRole.find: lambda scenario: any(change.name for change in scenario.changes),
    Health.observe: lambda scenario: scenario.changes,
    Steward.do: lambda scenario: scenario.changes,
}


@pytest.mark.parametrize(("function", "right", "wrong", "complaint"), BUGS.values(), ids=BUGS)
def test_the_simulator_catches_it_and_names_a_seed_that_replays(monkeypatch, function, right, wrong, complaint):
    source, module, made = textwrap.dedent(inspect.getsource(function)), sys.modules[function.__module__], {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(module), made)
    owner, name = function.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, made[name])

    with pytest.raises(TrialFailed, match=complaint) as first:
        for seed in range(SEEDS):
            if NEEDS.get(function, bool)(draw_scenario(random.Random(seed))):
                run_trial(seed)
    with pytest.raises(TrialFailed) as again:
        run_trial(first.value.seed)

    assert str(again.value) == str(first.value)
    assert str(first.value).endswith(f"--replay {seed}")
