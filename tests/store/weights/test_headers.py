import json

import pytest

from baton.store.weights.headers import read_header
from baton.utils.errors import BatonError
from tests.support.folders import weights


def read(content, size_known=True):
    asked = []

    def read_range(span):
        asked.append(span)
        return content[span.start : span.stop], len(content) if size_known else None

    return read_header(read_range, "m/model.safetensors"), asked


def file_of(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("size_known", [True, False])
def test_only_the_header_is_asked_for(size_known):
    tensors, asked = read(content := weights(), size_known)
    assert {name: (it.dtype, it.shape) for name, it in tensors.items()} == dict.fromkeys("ab", ("F32", (4, 8)))
    assert asked[-1].stop == len(content) - 2 * 4 * 8 * 4


def test_metadata_is_no_tensor_and_a_scalar_is_one():
    header = {"__metadata__": {"format": "pt"}, "scale": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}}
    assert {name: it.shape for name, it in read(file_of(header, bytes(4)))[0].items()} == {"scale": ()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it starts with b''"),
        (b"version https://git-lfs.github.com/spec/v1\n", "it starts with b'version '"),
        (b"<!DOCTYPE html>", "it starts with"),
        (weights()[:40], "truncated"),
        (weights()[:-1], "bytes, and its header calls for"),
        (weights() + b"\0", "bytes, and its header calls for"),
        (file_of([]), "Expected `object`"),
        (file_of(b'{"\xff": {}}'), "(?i:utf-8)"),
        (file_of(b'{"a":' + b"[" * 100_000), ""),
        (file_of({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 0]}}), ">= 0"),
        (file_of({"a": {"dtype": "F32", "shape": [1]}}), "data_offsets"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named(content, cause):
    with pytest.raises(BatonError, match=f"m/model.safetensors is cut off or is not a safetensors file: .*{cause}"):
        read(content)
