"""The `chatTemplate` setting, which is Jinja text or the path of a file. Routers get its text in the model card."""

import os
from pathlib import Path

from baton.api.input.chat_template.template import check_template
from baton.config.settings import WorkerSettings
from baton.store.weights.files import read_text
from baton.utils.errors import MODEL_REFUSED, BatonError

MAX_TEMPLATE_BYTES = 1 << 20


def with_template_text(settings: WorkerSettings) -> WorkerSettings:
    """The file is read once, before any weights are."""
    if not settings.chat_template:
        return settings
    try:
        return settings.model_copy(update={"chat_template": read_chat_template(settings.chat_template)})
    except BatonError as error:
        raise BatonError(f"{MODEL_REFUSED}: {error}") from None


def read_chat_template(setting: str) -> str:
    """Text with no Jinja tag could show no message, so it is taken for a path."""
    if "{{" in setting or "{%" in setting:
        check_template("the chatTemplate setting", setting)
        return setting
    path = Path(setting.strip())
    if not os.path.isfile(path):  # Path.is_file would raise for a very long name, or a folder that is closed.
        raise BatonError(f"chatTemplate: {setting!r:.200} is neither Jinja text nor a file that this worker can read")
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise BatonError(f"chatTemplate: {path} is larger than {MAX_TEMPLATE_BYTES >> 20} MiB")
    source = read_text(path)
    check_template(str(path), source)
    return source
