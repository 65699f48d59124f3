"""A model's tokens as llguidance needs them, from the same tokenizer that the API reads."""

from llguidance import LLTokenizer
from tokenizers import decoders

from baton.api.input.tokenizer import end_tokens, load_tokenizer
from baton.protocol.model_card import ModelCard
from baton.utils.errors import BatonError


def grammar_tokenizer(card: ModelCard) -> LLTokenizer:
    tokenizer, named = load_tokenizer(card.files)
    if not (ends := end_tokens(card, tokenizer, named)):
        raise BatonError("this model has no end token")
    if isinstance(decoder := tokenizer.decoder, decoders.Metaspace):  # llguidance knows only this way to say the same
        tokenizer.decoder = decoders.Sequence([decoders.Replace(decoder.replacement, " "), decoders.ByteFallback()])
    size = max(card.vocab_size, max(tokenizer.get_vocab().values()) + 1)
    text = tokenizer.to_str()
    del tokenizer  # llguidance builds its own, in the memory that this frees
    try:
        return LLTokenizer(text, n_vocab=size, eos_token=sorted(ends))
    except ValueError as error:
        raise BatonError(f"llguidance cannot read this model's tokenizer: {error}") from None
