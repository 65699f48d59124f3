"""The file through which workers get the list of LoRA adapters. They reload it when it changes."""

import json
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from baton.config.spec import Adapters, AdapterSpec
from baton.utils.errors import BatonError
from baton.utils.parsing import explain, read_yaml

FILE_VARIABLE = "BATON_ADAPTERS_FILE"


def encode_adapters(adapters: list[AdapterSpec]) -> str:
    return json.dumps([each.model_dump(exclude_unset=True) for each in adapters])


def read_adapters(path: Path) -> list[AdapterSpec]:
    """Read a YAML or JSON list, as under `model.adapters`. A missing file is an empty list."""
    if len(documents := read_yaml(path) if path.exists() else []) > 1:
        raise BatonError(f"{path} must hold one list of adapters")
    try:
        return TypeAdapter(Adapters).validate_python(documents[0] if documents else [])
    except ValidationError as error:
        raise BatonError(f"{path} must hold a list of adapters: {explain(error)}") from None
