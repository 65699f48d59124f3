"""Times the parts of a step. On a GPU it records events, so that the host never waits for them."""

import time

import torch


class Stopwatch:
    """It starts when it is made."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def seconds(self, lap: int) -> float:
        """Of one lap, counted from 0. The device must have finished it."""
        if self._on_gpu:
            return float(self._events[lap].elapsed_time(self._events[lap + 1])) / 1000
        return self._times[lap + 1] - self._times[lap]
