"""A prompt's tokens with their scores, for a reply that repeats the prompt."""

from baton.api.choice import Position, Scored
from baton.api.text import Detokenizer, Pieces
from baton.core.job import Score


def prompt_positions(pieces: Pieces, prompt: list[int], text: str, scores: list[Score]) -> list[Position]:
    """`scores` are those of the prompt's last tokens. Offsets are into `text`, which may spell out special tokens."""
    detokenizer, offset, positions = Detokenizer(pieces, continues_text=False), 0, []
    unscored: list[Score | None] = [None] * (len(prompt) - len(scores))
    for token, score in zip(prompt, [*unscored, *scores], strict=True):
        spell = detokenizer.spell
        chosen = Scored(token, spell(token), score.logprob if score else 0.0)
        alternatives = [Scored(other, spell(other), logprob) for other, logprob in score.alternatives] if score else []
        # A tokenizer that normalises text may make it longer.
        positions.append(Position(chosen, alternatives, min(offset, len(text)), scored=score is not None))
        offset += len(detokenizer.push(token))
        if not pieces[token] and text.startswith(name := pieces.label(token, b""), offset):
            offset += len(name)
            detokenizer = Detokenizer(pieces, continues_text=True)
    return positions
