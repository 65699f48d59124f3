"""The input limit that a server advertises."""

from contextlib import suppress

from baton.api.model import ServedModel
from baton.utils.errors import RequestError


def advertised_tokens(model: ServedModel) -> int:
    """The context, unless the model is made for retrieval. Its settings may then allow an input fewer tokens."""
    card = model.card
    if "generate" not in card.tasks or "modules.json" in card.files:
        with suppress(RequestError):  # a model that writes answers is served whatever those settings are
            return model.reader(card.tasks[-1]).settings.max_tokens
    return card.context_tokens
