"""What the n choices of one job share. Only the leader, the first open choice, computes or receives the prompt.

The others then fork from it. Each takes the prompt's full pages from the prefix cache, and computes the rest itself.
Only one at a time waits in the queue, so those behind it cost neither a copy of the prompt nor a page.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from baton.protocol.job import Event, Job, LogprobEntry, PromptLogprobs, Tokens

SendLogprobs = Callable[[int, list[LogprobEntry]], None]  # takes the leader's number and the prompt logprobs


@dataclass(slots=True, eq=False)
class SequenceGroup:
    leader: int  # the number of its sequence
    root_hash: bytes
    shared_tokens: int  # how many of each sequence's first tokens may go through the prefix cache
    unforked: list[int]  # the choices that have no sequence yet
    answers: bool  # if not, only the KV is wanted, for a peer
    send_logprobs: SendLogprobs | None = None  # to that peer
    numbers: dict[int, int] = field(default_factory=dict)  # by choice, of the sequences not yet released
    has_prompt: bool = False  # The leader has had the KV of all the prompt but its last token.
    leader_wanted: bool = True  # If not, the leader runs only until it has the prompt, for the other choices.
    prompt_logprobs: list[LogprobEntry] = field(default_factory=list)  # so far

    def give_up(self, choice: int) -> bool:
        """Note that a choice needs no more tokens. Return whether any other has yet to start."""
        if choice in self.unforked:
            self.unforked.remove(choice)
        elif self.numbers.get(choice) == self.leader:
            self.leader_wanted = False
        return bool(self.unforked) or (self.leader_wanted and not self.has_prompt)

    def take_prompt(self, job: Job, choice: int) -> list[Event]:
        """The leader, which is that choice, now has the prompt. Return the events that precede any token."""
        self.has_prompt = True
        logprobs, self.prompt_logprobs = self.prompt_logprobs, []
        if self.send_logprobs and logprobs:
            self.send_logprobs(self.leader, logprobs)
        if not self.answers:
            return []
        events: list[Event] = [] if job.scored_from is None else [PromptLogprobs(logprobs)]
        if not job.max_tokens:
            events += [Tokens([], "length", each) for each in [choice] * self.leader_wanted + self.unforked]
            self.leader_wanted, self.unforked = False, []
        return events


COPIED_TOKENS = 4096  # A shorter prompt is copied for each choice, since a plain list is faster.


class ForkedTokenList:
    """The tokens of a forked sequence, with the list methods that it needs. The prompt is shared, not copied."""

    __slots__ = ("_answer", "_prompt")

    def __init__(self, prompt: list[int], answer: list[int]) -> None:
        self._prompt, self._answer = prompt, list(answer)

    def __len__(self) -> int:
        return len(self._prompt) + len(self._answer)

    def __getitem__(self, positions: slice) -> list[int]:
        (start, end, _), boundary = positions.indices(len(self)), len(self._prompt)
        return self._prompt[start:end] + self._answer[max(0, start - boundary) : max(0, end - boundary)]

    def append(self, token: int) -> None:
        self._answer.append(token)


TokenList = list[int] | ForkedTokenList


def forked_tokens(job: Job, choice: int) -> TokenList:
    """The prompt, then the choice's answer so far."""
    return ForkedTokenList(job.prompt, job.choices[choice]) if len(job.prompt) > COPIED_TOKENS else job.tokens(choice)
