"""Workers with the same weights but other tokenizer, template or pooling files never serve as one."""

from baton.protocol.job import Admitted, Tokens
from tests.router.harness import Router


def router_of(always=False, **digests):
    router = Router(always=always)
    for name, digest in digests.items():
        router.add(name, files_digest=digest)
    return router


def test_workers_with_different_files_are_not_paired():
    router = router_of(always=True, p1="a", d1="b")
    assert not router.dispatcher.registry.ready()
    assert "tokenizer, template or pooling files" in router.dispatcher.registry.describe_mismatch()
    router.add("p2", files_digest="b")
    for _ in range(4):
        router.submit(files_digest="b")
    assert (len(router.jobs("p1")), len(router.jobs("p2"))) == (0, 4)


def test_a_stream_resumes_only_where_its_tokens_mean_the_same():
    router = router_of(d1="a", d2="b")
    request = router.stream(files_digest="a")
    router.lose("d1")
    router.wait(1)
    assert not router.jobs("d2") and not router.dispatcher.registry.can_serve(request.job)
    router.add("d3", files_digest="a")
    router.wait(1)
    assert [job.choices for job in router.jobs("d3")] == [[[7]]]


def test_a_job_that_has_not_begun_is_outdated_once_its_files_are_not_served():
    router = router_of(d1="b")
    request = router.submit(files_digest="a")
    router.wait(1)
    assert request.outdated and not router.jobs("d1")


def test_a_stored_job_that_names_no_files_goes_by_its_weights():
    router = router_of(d1="a")
    request = router.submit()
    router.emit(request, Admitted(0), Tokens([7]))
    assert len(router.jobs("d1")) == 1
