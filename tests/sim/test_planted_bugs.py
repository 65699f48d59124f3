"""Each bug is an edit to the source of one real function. The simulator must catch it within the seeds that CI runs."""

import inspect
import sys
import textwrap

import pytest

from baton.engine.pages import PagePool
from baton.transfer.guest import RoomGuest
from baton.transfer.host import RoomHost
from baton_decode.role import DecodeRole
from baton_prefill.role import PrefillRole
from baton_router.dispatcher import Dispatcher
from baton_sim.trial import TrialFailed, run_trial
from tests.sim.test_trials import SEEDS

LATE_WRITE = "wrote to page .* which has it back"
WRONG_KV = "a step reads page|while a WRITE read it"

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
        "self._waiting[request] = None",
        "pass",
        "never ended",
    ),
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
            run_trial(seed)
    with pytest.raises(TrialFailed) as again:
        run_trial(first.value.seed)

    assert str(again.value) == str(first.value)
    assert str(first.value).endswith(f"--replay {seed}")
