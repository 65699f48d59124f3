import pytest

from baton.utils.errors import BatonError
from baton_router.workers.discovery import WorkerSource


async def test_addresses_become_urls():
    assert await WorkerSource.parse("decode", "http://[::1]:81/").resolve() == {"http://[::1]:81"}
    assert await WorkerSource.parse("decode", "dns://localhost:81").resolve() in (
        {"http://127.0.0.1:81"},
        {"http://[::1]:81"},
    )


@pytest.mark.parametrize(
    "address", ["host:80", "http://host", "dns://:80", "http://host:x", "http://h:1/v1", "dns://a..b:1"]
)
def test_a_bad_address_is_named(address):
    with pytest.raises(BatonError, match=r"decode: .* is neither"):
        WorkerSource.parse("decode", address)
