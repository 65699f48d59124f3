"""The page pool with sliding groups. A seeded driver plays scheduler, peer and tier, and tracks each page."""

import random
from dataclasses import dataclass

import pytest

from baton.engine.kv_cache.block_table import BlockTable
from baton.engine.kv_cache.page_pool import PagePool
from baton.protocol.block_hash import hash_blocks
from baton.protocol.kv_cache_spec import window_start
from baton.protocol.wire import PageCounts

HASHES = hash_blocks(b"", range(20), 1)


def compute(pool, hashes, step=2):
    """Admit a prompt, and compute it in chunks. Return its block table and its hit."""
    table = pool.allocate(hashes, len(hashes))
    hit = computed = table.published
    while computed < len(hashes):
        computed = min(computed + step, table.allocated)
        pool.publish(table, hashes[:computed], computed)
    return table, hit


def test_pages_that_leave_the_window_are_cached_and_give_hits_at_any_length():
    pool = PagePool(50, windows=(0, 3), step_pages=2)
    table, _ = compute(pool, HASHES)
    assert pool.counts() == PageCounts(50, free=10, cached=17, in_use=20 + 3)
    assert [pool.longest_hit(HASHES[:length]) for length in range(21)] == list(range(21))
    assert [(group.first, group.end) for group in table.groups] == [(0, 20), (17, 20)]


def test_a_hit_ends_where_a_whole_window_is_cached():
    pool = PagePool(40, windows=(0, 3), step_pages=2)
    table, _ = compute(pool, HASHES)
    pool.release(pool.allocate([], 5))  # which evicts the 10 pages that left the window first
    assert [pool.longest_hit(HASHES[:length]) for length in (5, 12, 14, 20)] == [0, 0, 14, 20]
    pool.release(table)
    pool.discard(HASHES[19:])
    assert pool.longest_hit(HASHES) == 19


def test_a_prompt_whose_hit_does_not_fit_beside_its_own_window_is_admitted_without_it():
    pool = PagePool(6, windows=(3,), step_pages=2)
    pool.release(compute(pool, HASHES[:10])[0])
    short = pool.allocate(HASHES[:10], 13)
    assert short.published == 10
    pool.release(short)
    assert pool.longest_hit(HASHES) == 10 and compute(pool, HASHES)[1] == 0


def test_a_handover_reserves_the_last_window_and_shares_what_the_full_group_has():
    pool = PagePool(60, windows=(0, 3), step_pages=8)
    for length, lacking in [(10, [0, 6]), (20, [9, 16])]:
        hashes = HASHES[:9] + hash_blocks(bytes([length]), range(length - 9), 1)
        table = pool.allocate(hashes[:5], length, remote=True)
        pool.prepare_to_receive(table, hashes[:-1], table.published, length - 1)
        assert [group.cached_end for group in table.groups] == lacking and table.page_count == length + 4
        pool.publish(table, hashes[:-1], length - 1)
    assert pool.counts().in_use == 10 + 20 - 9 + 2 * 4


@dataclass(eq=False)
class Request:
    hashes: list[bytes]  # of its prompt and its answer, with one token to a page
    table: BlockTable
    computed: int
    pinned: bool = False


class Driver:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.windows, self.step = rng.choice([(2,), (0, 1), (0, 0, 3), (1, 4), (0, 2, 2)]), rng.randint(1, 4)
        self.total, self.reported = rng.randint(6, 30) * len(self.windows), set()
        self.pool = PagePool(self.total, True, self.report, self.windows, self.step)
        self.stems = [rng.choices(range(2), k=24) for _ in range(2)]
        self.contents, self.requests, self.quarantines, self.prefixes = {}, [], [], []

    def report(self, block_hash, cached):
        assert (block_hash in self.reported) != cached
        self.reported ^= {block_hash}

    def admit(self):
        rng, pool = self.rng, self.pool
        tokens = rng.choice(self.stems)[: rng.randint(0, 24)] + rng.choices(range(2), k=rng.randint(2, 8))
        self.prefixes.append(hashes := hash_blocks(b"", tokens, 1))
        length, how = rng.randint(1, len(hashes)), rng.choice(["compute", "compute", "receive", "load"])
        hit = pool.longest_hit(hashes[: length - 1])
        assert hit == max(each for each in range(length) if self.is_hit(hashes, each))
        if not (table := pool.allocate(hashes[: length - 1], length, remote=how == "receive")):
            assert self.requests or pool.pages_needed(length) > pool.usable, "an idle pool refuses what fits"
            return
        self.requests.append(request := Request(hashes, table, table.published))
        if how == "load" or rng.random() < 0.2:
            self.load(request, rng.randint(request.computed, length - 1))
        if how == "receive" and rng.random() < 0.8:
            self.receive(request)

    def is_hit(self, hashes, length):
        return all(
            each + suffix in self.pool._cache
            for window, suffix in self.pool._groups
            for each in hashes[window_start(window, length) : length]
        )

    def load(self, request, end):
        self.pool.skip_to(request.table, end)
        self.write(request, [request.computed] * len(self.windows), end)
        self.check()
        if self.rng.random() < 0.5:
            self.pool.rewind(request.table, request.computed)
        else:
            self.finish(request, end)

    def receive(self, request):
        table, end = request.table, request.table.length - 1
        self.pool.prepare_to_receive(table, request.hashes[:end], request.computed, end)
        assert all(len(group.pages) <= group.window + 1 for group in table.groups if group.window)
        self.write(request, [group.cached_end for group in table.groups], end)
        if self.rng.random() < 0.2:
            self.quarantines.append(self.pool.quarantine(table))
            self.requests.remove(request)
        else:
            self.finish(request, end)

    def advance(self, request):
        table, start = request.table, request.computed
        if start < table.length:
            assert table.allocated > start, "an admitted prompt waits for pages"
            self.pool.grow(table, min(table.length, start + self.rng.randint(1, 2 * self.step)))
        elif start == len(request.hashes) or not self.pool.grow(table, start + 1):
            return self.release(request)
        end = min(table.allocated, start + self.step)
        for group, own in enumerate(table.groups):
            pages = own.between(first := window_start(own.window, start), start)
            assert [self.contents[page] for page in pages] == [(group, each) for each in request.hashes[first:start]]
        self.write(request, [start] * len(self.windows), end)
        self.finish(request, end)
        assert all(len(each.pages) <= 2 * (each.window + self.step) + 1 for each in table.groups if each.window)

    def write(self, request, starts, end):
        cached = {entry.page for entry in self.pool._cache._entries.values()}
        for number, (group, start) in enumerate(zip(request.table.groups, starts, strict=True)):
            for page, block_hash in zip(
                group.between(start, end), request.hashes[max(start, group.first) : end], strict=True
            ):
                assert page not in cached
                self.contents[page] = number, block_hash

    def finish(self, request, end):
        request.computed = end
        self.pool.publish(request.table, request.hashes[:end], end)

    def release(self, request):
        self.pool.release(request.table)
        self.requests.remove(request)

    def check(self):
        groups = [group for request in self.requests for group in request.table.groups]
        shared = {entry.page for group in groups for entry in group.cached + group.skipped}
        private = [page for group in groups for page in group.pages if page not in shared]
        private += [page for each in self.quarantines for page in each.pages]
        counts = self.pool.counts()
        assert len({*private}) == len(private) and counts.in_use + counts.quarantined == len(shared) + len(private)

    def check_events(self):
        """What is reported is each prefix of a page that the last group has cached."""
        wanted = set()
        for hashes in self.prefixes:
            ends = [end for end, each in enumerate(hashes, 1) if each in self.pool._cache]
            wanted.update(hashes[: max(ends, default=0)])
        assert self.reported == wanted

    def run(self):
        for _ in range(150):
            roll, request = self.rng.random(), self.requests and self.rng.choice(self.requests)
            if roll < 0.25 or not request:
                self.admit()
            elif roll < 0.3 and self.quarantines:
                self.pool.restore(self.quarantines.pop())
            elif roll < 0.35 or request.pinned:
                self.release(request)
            elif roll < 0.38:
                self.pool.pin(request.table)
                request.pinned = True
            else:
                self.advance(request)
            self.check()
        self.check_events()
        for request in self.requests:
            self.pool.release(request.table)
        for pages in self.quarantines:
            self.pool.restore(pages)
        self.pool.flush()
        assert self.pool.counts() == PageCounts(self.total, free=self.total) and not self.reported


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_page_is_lost_shared_while_written_or_read_stale(first_seed):
    for seed in range(first_seed, first_seed + 50):
        Driver(seed).run()
