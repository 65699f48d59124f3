"""Checks that a draft model's token ids mean what the target's do."""

import json
from collections.abc import Mapping

from baton.utils.errors import BatonError

_OTHER_TOKENIZERS = "tekken.json", "tiktoken.model"


def require_same_vocabulary(draft: Mapping[str, str], target: Mapping[str, str]) -> None:
    """Takes two checkpoints' text files. Added tokens may differ, as they do among the fine-tunes of one family."""
    ours, theirs = _ordinary_tokens(draft), _ordinary_tokens(target)
    if ours is None or theirs is None:
        if ours is not theirs or any(draft.get(name) != target.get(name) for name in _OTHER_TOKENIZERS):
            raise BatonError("its tokenizer file differs from the model's")
        return
    added = _added_ids(draft) | _added_ids(target)
    for token in sorted((ours.keys() | theirs.keys()) - added):
        if (here := ours.get(token)) != (there := theirs.get(token)):
            names = ["missing" if each is None else repr(each) for each in (here, there)]
            raise BatonError(
                f"it has another vocabulary. Token {token} is {names[0]} in it, and {names[1]} in the model. "
                "Use a smaller model with the same tokenizer."
            )


def _ordinary_tokens(files: Mapping[str, str]) -> dict[int, str] | None:
    """By id. None for a tokenizer that is not in one of Hugging Face's formats."""
    try:
        if "tokenizer.json" in files:
            vocabulary = json.loads(files["tokenizer.json"])["model"]["vocab"]
        elif "vocab.json" in files:
            vocabulary = json.loads(files["vocab.json"])
        else:
            return None
        if isinstance(vocabulary, list):  # Unigram's has (token, score) in the order of the ids.
            return {number: token for number, (token, _) in enumerate(vocabulary)}
        return {int(number): token for token, number in vocabulary.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatonError(f"a tokenizer's vocabulary cannot be read: {error!r}") from None


def _added_ids(files: Mapping[str, str]) -> set[object]:
    added = json.loads(files.get("tokenizer.json", "{}")).get("added_tokens")
    return {each.get("id") for each in added if isinstance(each, dict)} if isinstance(added, list) else set()
