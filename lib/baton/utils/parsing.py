"""Reads and validates the files and values that users write, with error messages that name the fault."""

import io
import json
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import yaml
from pydantic import Field, ValidationError

from baton.utils.errors import BatonError

MAX_YAML_BYTES = 4 << 20
QUANTITY = r"([0-9]{1,18}(\.[0-9]{1,9})?)([KMGTP]i|[kMGTP])?"  # a size in bytes, as Kubernetes writes it

Parsed = TypeVar("Parsed")


class TextRule(NamedTuple):
    """A regex check that pydantic and the API server (through CEL) both apply, with the same error message."""

    pattern: str  # matches the whole string, in the syntax that Python and RE2 share
    message: str

    def check(self, text: str) -> str:
        if not re.fullmatch(self.pattern, text):
            raise ValueError(self.message)
        return text

    def cel(self, subject: str = "self") -> dict[str, Any]:
        return {"rule": f"{subject}.matches(r'^(?:{self.pattern})$')", "message": self.message}

    def field(self, max_length: int) -> Any:
        return Field(max_length=max_length, json_schema_extra={"x-kubernetes-validations": [self.cel()]})


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise BatonError(f"Cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise BatonError(f"{path} is larger than {max_bytes >> 20} MiB")
    return content


def read_text(path: Path, max_bytes: int) -> str:
    """Read UTF-8 with an optional BOM and any line endings."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, max_bytes)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise BatonError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def parse_json_object(text: str, path: Path | str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BatonError(f"{path} is cut off or is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise BatonError(f"{path} must hold a JSON object")
    return content


def read_yaml(path: Path) -> list[Any]:
    """Return the file's non-empty documents."""
    try:
        return [document for document in yaml.safe_load_all(read_bytes(path, MAX_YAML_BYTES)) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise BatonError(f"{path} is not valid YAML: {_without_quoting(error)}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise BatonError(f"{path} is not valid YAML: {error}") from None


def _without_quoting(error: yaml.MarkedYAMLError) -> str:
    """Describe the error without PyYAML's quote of the line, tag or alias, any of which may hold a secret."""
    problem = str(error.problem)
    if isinstance(error, yaml.composer.ComposerError | yaml.constructor.ConstructorError):
        problem = problem.partition(" '")[0]
    mark = error.problem_mark
    return f"line {mark.line + 1}, column {mark.column + 1}: {problem}" if mark else problem


def explain(error: ValidationError, label: Callable[[str], str] = str) -> str:
    """Name each bad field and its fault, but never its value, which may be a secret."""
    faults = []
    for fault in error.errors():
        reason = "unknown field" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, ")
        faults.append(f"{label('.'.join(map(str, fault['loc'])))}: {reason}")
    return "; ".join(faults)


def convert(value: object, kind: type[Parsed], where: str) -> Parsed:
    try:
        # Not strict, because YAML reads an override such as 1e6 as a string.
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise BatonError(f"{where}: {error}") from None


def parse_bytes(size: object) -> int:
    if not (found := re.fullmatch(QUANTITY, str(size))):
        raise ValueError("must be a size such as 500Mi, 4Gi or 2G")
    unit = found[3] or ""
    power = " KMGTP".index(unit[:1].upper() or " ")
    return int(Decimal(found[1]) * (1024 if unit.endswith("i") else 1000) ** power)
