from baton.protocol.job import Admitted
from baton_router.status.reports import demand_of
from tests.router.harness import LONG, Router


def test_a_prompt_counts_as_delayed_by_the_time_that_its_prefill_worker_gives_to_streams():
    router = Router("p", "d", always=True)
    request = router.submit(prompt=LONG)
    router.emit(request, Admitted(48))

    def unread_and_delayed():
        demand = demand_of([request], 1, 0)
        return demand.unread_tokens, demand.delayed_tokens

    assert unread_and_delayed() == (2000, 0)
    router.workers["p"].prefill_share = 0.25
    assert unread_and_delayed() == (2000, 1500)
