"""Reads an InferencePool from a file, as `kubectl apply` would."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from pydantic import ConfigDict, ValidationError

from baton.config.spec import API_VERSION, GROUP, KIND, PoolName, PoolSpec, SpecModel
from baton.utils.errors import BatonError
from baton.utils.parsing import MAX_YAML_BYTES, explain, read_yaml


class Manifest(NamedTuple):
    name: str
    spec: PoolSpec


class _Metadata(SpecModel):
    model_config = ConfigDict(extra="ignore")  # labels, and the fields that a cluster adds

    name: PoolName


class _Document(SpecModel):
    api_version: str
    kind: Literal["InferencePool"]
    metadata: _Metadata
    spec: PoolSpec
    status: Any = None


def read_pool(path: Path) -> Manifest:
    """Return the file's one pool. Objects of other kinds are skipped."""
    pools = [found for found in _objects(_as_json(read_yaml(path), path), path) if _is_ours(found)]
    if len(pools) != 1:
        wanted = f"one object with `apiVersion: {API_VERSION}` and `kind: {KIND}`"
        raise BatonError(f"{path} must hold {wanted}, but holds {len(pools)}")
    if pools[0].get("apiVersion") != API_VERSION:
        raise BatonError(f"{path}: apiVersion: must be {API_VERSION}")
    _refuse_repeated_keys(path)
    try:
        document = _Document.model_validate(pools[0])
    except ValidationError as error:
        raise BatonError(f"{path}: {explain(error)}") from None
    return Manifest(document.metadata.name, document.spec)


def _as_json(documents: list[Any], path: Path) -> Any:
    """As in kubectl, dates and numeric keys become strings. Aliases are expanded, so the size is checked again."""
    text = bytearray()
    try:
        for piece in json.JSONEncoder(default=str, allow_nan=False).iterencode(documents):
            text += piece.encode()
            if len(text) > MAX_YAML_BYTES:
                raise BatonError(f"{path} expands to more than {MAX_YAML_BYTES >> 20} MiB")
    except (TypeError, ValueError, RecursionError) as error:
        raise BatonError(f"{path} holds something that JSON cannot: {error}") from None
    return json.loads(text)


def _objects(documents: list[Any], path: Path) -> Iterator[dict[str, Any]]:
    for document in documents:
        if not isinstance(document, dict):
            raise BatonError(f"{path} is not a manifest: each document must be a mapping with apiVersion and kind")
        if isinstance(items := document.get("items"), list):  # what `kubectl get` prints
            yield from _objects(items, path)
        else:
            yield document


def _is_ours(found: dict[str, Any]) -> bool:
    """The Gateway API also has an InferencePool. One with no API group counts as Baton's, so that it gets an error."""
    group, slash, _ = str(found.get("apiVersion")).partition("/")
    return group == GROUP or (found.get("kind") == KIND and not slash)


def _refuse_repeated_keys(path: Path) -> None:
    """PyYAML keeps the last of two equal keys, which would silently drop a section."""
    if not path.is_file():  # a pipe cannot be read twice
        return
    nodes = list(yaml.compose_all(path.read_bytes(), yaml.SafeLoader))
    while nodes:
        node = nodes.pop()
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if key.value in seen:
                    raise BatonError(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
                nodes.append(value)
