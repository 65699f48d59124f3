"""The tokens of a sequence that shares its prompt with the other choices of its job."""

from baton.core.job import Job

COPIED_TOKENS = 4096  # A shorter prompt is copied for each choice, since a plain list is faster.


class SharedTokens:
    """As much of a list as a forked sequence needs. Only the answer is its own."""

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

    def pop(self) -> int:
        return self._answer.pop()


TokenList = list[int] | SharedTokens


def forked_tokens(job: Job, choice: int) -> TokenList:
    """The prompt, then the choice's answer so far."""
    return SharedTokens(job.prompt, job.choices[choice]) if len(job.prompt) > COPIED_TOKENS else job.tokens(choice)
