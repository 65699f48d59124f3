"""`image_data` and `video_data`, which may be one value, a list, or a list of lists."""

import re
from typing import Annotated, Any

from pydantic import PlainValidator

from baton.api.errors import invalid
from baton.api.input.chat import MediaUrl
from baton.api.input.multimodal.attachments import Attachment
from baton.api.input.sampling_options import is_absent

_VIDEO = "<video>"
_One = str | MediaUrl


def _urls(value: Any, depth: int = 0) -> Any:
    if isinstance(value, list) and depth < 2:
        return [_urls(each, depth + 1) for each in value]
    if not isinstance(url := value.get("url", value) if isinstance(value, dict) else value, str) and not is_absent(url):
        raise ValueError(
            "must be a URL or base64, a list of those, or for a batch a list of lists. Embeddings are refused"
        )
    return url or None


MediaData = Annotated[Any, PlainValidator(_urls, json_schema_input_type=_One | list[_One | list[_One] | None])]


def by_prompt(value: Any, prompts: int, is_batch: bool, param: str) -> list[list[str]]:
    if not isinstance(value, list) or not any(value):
        return [[value] if isinstance(value, str) else []] * prompts
    if not is_batch and not any(isinstance(each, list) for each in value):
        value = [value]
    if len(value) != prompts:
        raise invalid(param, f"a list needs one entry for each of the {prompts} prompts")
    return [list(filter(None, each if isinstance(each, list) else [each])) for each in value]


def in_order(
    prompt: str | list[int], placeholder: str, attachments: list[Attachment]
) -> tuple[str | list[int], list[Attachment]]:
    """The images come first. A placeholder takes the first attachment that is left, and `<video>` the next video."""
    if not isinstance(prompt, str) or _VIDEO not in prompt or attachments[-1].kind != "video":
        return prompt, attachments
    left, ordered = list(attachments), []
    for mark in re.findall(f"{re.escape(placeholder)}|{_VIDEO}", prompt)[: len(left)]:
        ordered.append(next((each for each in left if each.kind == "video" or mark != _VIDEO), left[0]))
        left.remove(ordered[-1])
    return prompt.replace(_VIDEO, placeholder), ordered + left
