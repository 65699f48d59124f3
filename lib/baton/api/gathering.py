"""A choice's Deltas, joined into one."""

from baton.api.choice import CallDelta, Delta


class Gathered:
    def __init__(self, index: int) -> None:
        self._tokens: list[int] = []
        self._whole = Delta(index, "", tokens=self._tokens)
        self._text, self._reasoning = bytearray(), bytearray()  # far smaller than lists of pieces
        self._calls: list[tuple[CallDelta, bytearray]] = []

    def add(self, delta: Delta) -> None:
        whole = self._whole
        whole.finish, whole.matched = delta.finish, delta.matched
        self._tokens += delta.tokens
        self._text += delta.text.encode()
        if delta.reasoning:
            self._reasoning += delta.reasoning.encode()
        for call in delta.calls:
            if call.index == len(self._calls):
                self._calls.append((call, bytearray()))
            self._calls[call.index][1].extend(call.arguments.encode())
        if delta.positions is not None:
            whole.positions = whole.positions or []
            whole.positions += delta.positions
        if delta.hidden is not None:
            whole.hidden = whole.hidden or []
            whole.hidden += delta.hidden

    def whole(self) -> Delta:
        whole = self._whole
        whole.text, whole.reasoning = self._text.decode(), self._reasoning.decode()
        whole.calls = [CallDelta(call.index, call.id, call.name, arguments.decode()) for call, arguments in self._calls]
        return whole
