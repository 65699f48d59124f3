"""A circuit breaker for each pair of workers whose KV transfer failed. Both go on serving with other partners.

A failure opens the breaker for 1 s, and for twice as long after each failed probe, up to 30 s.

A `lasting` failure says that the two can never pair, for example because their weights differ. But decode was refused
by whichever process is at prefill's address, and that may have replaced a process whose loss the router has not yet
noticed. So such a failure is confirmed only when the same prefill process reports its status afterwards.
"""

from dataclasses import dataclass

from baton.protocol.job import Failed
from baton.protocol.wire import STATUS_INTERVAL_SECONDS

MIN_OPEN_SECONDS, MAX_OPEN_SECONDS = 1.0, 30.0
PROBE_SECONDS = 6.0  # longer than a KV transfer takes to fail
CONFIRM_SECONDS = STATUS_INTERVAL_SECONDS  # A status that arrives sooner may have been sent before the failure.

PairIds = tuple[str, str]  # the prefill worker's, then the decode worker's


@dataclass
class _Breaker:
    failure: Failed
    failed_at: float  # when the pair first failed in this way
    open_seconds: float
    open_until: float
    probing: bool = False
    confirmed: bool = False


class CircuitBreaker:
    def __init__(self) -> None:
        self._breakers: dict[PairIds, _Breaker] = {}

    def open_pairs(self, now: float) -> set[PairIds]:
        """The pairs that must get no request now."""
        return {pair for pair, breaker in self._breakers.items() if now < breaker.open_until}

    def incompatible_pairs(self) -> dict[PairIds, Failed]:
        """The pairs that are confirmed never to work, each with the reason."""
        return {pair: breaker.failure for pair, breaker in self._breakers.items() if breaker.confirmed}

    def record_attempt(self, pair: PairIds, now: float) -> None:
        """One request probes a pair that has failed, and the breaker stays open for the others."""
        if breaker := self._breakers.get(pair):
            breaker.open_until, breaker.probing = now + PROBE_SECONDS, True

    def record_failure(self, pair: PairIds, failure: Failed, now: float) -> None:
        if not (breaker := self._breakers.get(pair)):
            self._breakers[pair] = _Breaker(failure, now, MIN_OPEN_SECONDS, now + MIN_OPEN_SECONDS)
        elif breaker.probing:  # Transfers that fail together count once.
            breaker.open_seconds = min(2 * breaker.open_seconds, MAX_OPEN_SECONDS)
            breaker.open_until, breaker.probing = now + breaker.open_seconds, False
            if failure != breaker.failure:
                breaker.failure, breaker.failed_at, breaker.confirmed = failure, now, False

    def record_success(self, pair: PairIds) -> None:
        self._breakers.pop(pair, None)

    def record_status(self, worker_id: str, now: float) -> None:
        """The worker is still alive, which confirms the lasting failures in which it was the prefill worker."""
        for (prefill_id, _), breaker in self._breakers.items():
            if prefill_id == worker_id and breaker.failure.lasting and now >= breaker.failed_at + CONFIRM_SECONDS:
                breaker.confirmed = True

    def reset(self, worker_id: str) -> None:
        """Forget the failures of a worker that has left or has changed its weights."""
        self._breakers = {pair: breaker for pair, breaker in self._breakers.items() if worker_id not in pair}
