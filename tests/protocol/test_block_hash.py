import hashlib
import random
import sys

import pytest

from baton.protocol import block_hash
from baton.protocol.block_hash import hash_blocks

NATIVE = "baton.protocol._block_hash"


@pytest.fixture
def native():
    return pytest.importorskip(NATIVE, reason="install with a C++ compiler", exc_type=ImportError).hash_pages


@pytest.fixture(params=["native", "python"])
def either(request, monkeypatch):
    chosen = request.getfixturevalue("native") if request.param == "native" else block_hash._hash_pages_in_python
    monkeypatch.setattr(block_hash, "_hash_pages", chosen)


def by_definition(previous, tokens, page_size, marks):
    for start in range(0, len(tokens) - page_size + 1, page_size):
        message = previous + b"".join(token.to_bytes(4, "little") for token in tokens[start : start + page_size])
        for position, content in marks:
            if start <= position < start + page_size:
                message += (position - start).to_bytes(4, "little") + content
        yield (previous := hashlib.blake2b(message, digest_size=16).digest())


def test_the_extension_is_used_where_it_was_built(native):
    assert block_hash._hash_pages is native


@pytest.mark.parametrize("page_size", [1, 3, 16, 27, 28, 29, 60, 64, 1000])  # 28 and 60 fill BLAKE2b's blocks exactly
def test_a_hash_covers_the_previous_hash_the_tokens_and_the_marks(either, page_size):
    draw = random.Random(page_size)
    for _ in range(20):
        tokens = [draw.getrandbits(draw.choice([1, 17, 32])) for _ in range(draw.randrange(4 * page_size))]
        positions = draw.choices(range(-page_size, 5 * page_size), k=draw.randrange(5))
        marks = [(position, draw.randbytes(draw.randrange(200))) for position in positions]
        previous = draw.randbytes(draw.choice([0, 16, 16, 130]))
        expected = list(by_definition(previous, tokens, page_size, marks))
        assert hash_blocks(previous, tokens, page_size, marks) == expected
        assert hash_blocks(previous, tuple(tokens), page_size, marks) == expected


def test_messages_of_every_length_hash_as_hashlib_does(native):
    for size in range(400):
        previous = random.Random(size).randbytes(size)
        assert native(previous, [2**32 - 1], 1, {}) == list(by_definition(previous, [2**32 - 1], 1, []))


@pytest.mark.parametrize("token", [-1, 2**32, 2**64, 1.0, None])
def test_a_token_that_does_not_fit_is_refused_and_not_cut(native, token):
    with pytest.raises(ValueError, match="unsigned 32-bit"):
        native(b"", [1, 2, 3, token], 2, {})


def test_an_empty_page_is_refused(native):
    with pytest.raises(ValueError, match="at least one token"):
        native(b"", [1], 0, {})


def test_the_extension_keeps_no_reference(native):
    tokens, mark = [1000, 2000], bytes(20)
    before = sys.getrefcount(tokens), sys.getrefcount(mark)
    hashes, plain = native(b"", tokens, 1, {1: mark}), [bytes(16)]
    assert (sys.getrefcount(tokens), sys.getrefcount(mark)) == before
    counts = [(sys.getrefcount(each), sys.getrefcount(each[0])) for each in (hashes, plain)]
    assert counts[0] == counts[1]
