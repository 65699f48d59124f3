"""Writes random output under a grammar, as a model would whose tokens are masked by llguidance."""

from llguidance import LLMatcher

_MAX_TOKENS = 4000
_ALLOWED = 200  # in a mask


def walk(vocabulary, grammar, chance, pieces):
    """Return the tokens but the end token. It often goes on with one of the pieces, as far as the grammar lets it."""
    matcher, tokens = LLMatcher(vocabulary, grammar, log_level=0), []
    while len(tokens) < _MAX_TOKENS:
        mask = bytearray(matcher.compute_logit_bias())
        assert not matcher.is_error(), (matcher.get_error(), vocabulary.decode_str(tokens))
        may_end = any(mask[end] for end in vocabulary.eos_tokens)
        for end in vocabulary.eos_tokens:
            mask[end] = 0
        if may_end and (_ALLOWED not in mask or chance.random() < 0.1):
            return tokens
        piece = chance.choice(pieces)
        if chance.random() < 0.3 or not mask[piece[0]]:
            at = chance.randrange(mask.index(_ALLOWED), mask.rindex(_ALLOWED) + 1)
            piece = [chance.choice([mask.index(_ALLOWED, at), mask.rindex(_ALLOWED, 0, at + 1)])]
        piece = piece[: matcher.validate_tokens(piece)]
        assert piece and matcher.consume_tokens(piece)
        tokens += piece
    raise AssertionError(f"it never ends: {vocabulary.decode_str(tokens)}")
