"""How fast a worker is, and so how much of a prompt it can read between two tokens of its streams."""

from msgspec import Struct

NO_TARGET = 0.0
"""As the longest gap that a stream may see: twice what a step takes undisturbed."""

_AIM = 0.6  # of a target: a step that is planned to just meet it misses as often as not
_LEAST_PROMPT_SHARE = 0.1  # however tight a target is, a prompt that is here must finish


class Pace(Struct, frozen=True):
    """Zero is not yet measured."""

    step_seconds: float = 0.0  # a step of streams alone
    token_seconds: float = 0.0  # each prompt token

    def prompt_share(self, gap: float) -> float:
        """The part of a step that prompts may take if it must stay within `gap` seconds. It may be negative."""
        return 0.5 if gap == NO_TARGET else 1 - self.step_seconds / (_AIM * gap)

    def prompt_tokens_within(self, gap: float) -> int:
        spare = (2 * self.step_seconds if gap == NO_TARGET else _AIM * gap) - self.step_seconds
        seconds = max(spare, _LEAST_PROMPT_SHARE * self.step_seconds)
        return max(1, int(seconds / self.token_seconds)) if self.token_seconds else 1
