"""SGLang's `sampling_params`."""

import json
from functools import cached_property
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from baton.api.errors import invalid
from baton.api.input.fields import UnsupportedFields, reject_unsupported
from baton.api.input.sampling_options import Count, Int64, SamplingOptions
from baton.api.input.structured_output.constraints import Constraint

_UNSUPPORTED: UnsupportedFields = {
    "min_new_tokens": (0,),
    "skip_special_tokens": (True,),
    **dict.fromkeys(["stop_regex", "structural_tag", "beam_width"], ()),
}
_NO_LIMIT = 2**31

# A model tends to follow a number with whitespace rather than EOS. With digits alone it would never stop.
_AFTER_NUMBER = [" ", "\n"]
_DTYPES = {
    "int": (r"[-+]?[0-9]+[ \n]?", _AFTER_NUMBER),
    "float": (r"[-+]?[0-9]*\.?[0-9]+[ \n]?", _AFTER_NUMBER),
    "bool": ("True|False", []),
    "str": (r'"[\w\s]*"', []),
}


class SGLangSamplingParams(SamplingOptions):
    max_tokens: Count | None = Field(128, validation_alias=AliasChoices("max_new_tokens", "max_tokens"))
    seed: Int64 | None = Field(None, validation_alias=AliasChoices("sampling_seed", "seed"))
    no_stop_trim: bool = False
    regex: str | None = None
    json_schema: str | dict[str, Any] | None = None
    ebnf: str | None = None
    dtype: Literal["int", "float", "bool", "str"] | None = None
    custom_params: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _preprocess(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        reject_unsupported(fields, _UNSUPPORTED, "sampling_params.")
        return fields | {"max_new_tokens": _NO_LIMIT} if fields.get("max_new_tokens", 0) is None else fields

    @cached_property
    def custom_params_json(self) -> str:
        """Serialized once, however many prompts share these parameters."""
        try:
            return json.dumps(self.custom_params, allow_nan=False)
        except ValueError:
            raise invalid("sampling_params.custom_params", "its numbers must be finite") from None

    def constraint(self) -> Constraint | None:
        given = [
            Constraint("regex", self.regex, "sampling_params.regex"),
            Constraint("json", self.json_schema, "sampling_params.json_schema"),
            Constraint("grammar", self.ebnf, "sampling_params.ebnf"),
            Constraint("regex", self.dtype and _DTYPES[self.dtype][0], "sampling_params.dtype"),
        ]
        given = [each for each in given if each.value]
        if len(given) > 1:
            raise invalid("sampling_params", "only one of regex, json_schema, ebnf and dtype may be given")
        return given[0] if given else None

    def stops(self) -> list[str]:
        return self.stop + _DTYPES[self.dtype][1] if self.dtype else self.stop
