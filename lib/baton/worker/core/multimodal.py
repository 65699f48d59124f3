"""Preprocesses a job's images in a thread, once it is known which of them the prefix cache and peers leave."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from baton.api.input.multimodal.processor import MultimodalProcessor
from baton.engine.executor.multimodal import MultimodalEncoder
from baton.engine.loop import CallQueue
from baton.engine.plan import MultimodalInput
from baton.engine.scheduler.scheduler import Scheduler
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, Job, Media
from baton.utils.errors import RequestError

_Key = tuple[bytes, int]  # an image's or video's digest, and the number of one of its views
_Tiles = dict[_Key, list[Image]]


@dataclass
class _JobMedia:
    media: list[Media]
    tiles: _Tiles = field(default_factory=dict)  # Only an admitted prompt has any, so the KV pool bounds them.
    pending: Future[_Tiles] | None = None


class ImageTiles:
    """Cuts jobs' images into tiles, and gives their pixels to the multimodal encoder."""

    def __init__(self, processor: MultimodalProcessor) -> None:
        self.jobs: dict[str, _JobMedia] = {}
        self._processor = processor

    def cut(self, media: list[Media], wanted: set[_Key]) -> _Tiles:
        tiles: _Tiles = {}
        for each in {each.digest: each for each in media if any(each.digest == key[0] for key in wanted)}.values():
            try:
                views = self._processor.tiles(each)
            except RequestError as error:
                raise RequestError(error.code, f"An image or video {error.message}.") from None
            if len(views) != len(each.views):
                raise RequestError("invalid_request", "An image is not of the size that its header states.")
            tiles |= {
                (each.digest, number): view for number, view in enumerate(views) if (each.digest, number) in wanted
            }
        return tiles

    def pixels(self, mm_input: MultimodalInput) -> NDArray[np.float32]:
        key = mm_input.digest, mm_input.number
        holders = [job for job in self.jobs.values() if any(each.digest == mm_input.digest for each in job.media)]
        found = [job.tiles.pop(key) for job in holders if key in job.tiles]
        if not found:  # After a retraction, the engine's thread cuts this view and those that follow it.
            media = next(each for each in holders[0].media if each.digest == mm_input.digest)
            later = {(mm_input.digest, number) for number in range(mm_input.number, len(media.views))}
            holders[0].tiles |= self.cut([media], later)
            found = [holders[0].tiles.pop(key)]
        settings = self._processor.settings
        pixels = np.stack([np.asarray(tile) for tile in found[0]]).astype(np.float32)
        if settings.do_rescale:
            pixels *= settings.rescale_factor
        if settings.do_normalize:
            pixels -= np.array(settings.image_mean, np.float32)
            pixels /= np.array(settings.image_std, np.float32)
        return pixels.transpose(0, 3, 1, 2)


class MultimodalPreprocessor:
    """Makes a sequence wait until the tiles that its steps will need are cut."""

    def __init__(self, tiles: ImageTiles, encoder: MultimodalEncoder, scheduler: Scheduler, inbox: CallQueue) -> None:
        self._tiles, self._encoder, self._scheduler, self._inbox = tiles, encoder, scheduler, inbox
        self._threads = ThreadPoolExecutor(2, "tiles")

    def add(self, job: Job) -> None:
        if job.media:
            self._tiles.jobs[job.id] = _JobMedia(job.media)

    def prepare(self, sequence: Sequence) -> None:
        first, last = sequence.computed, len(sequence.tokens) - 1
        if sequence.remote:  # This worker runs the last token, and further choices compute its whole page again.
            first = last - last % self._scheduler.limits.page_size if len(sequence.job.choices) > 1 else last
        mm_inputs = sequence.mm_inputs(first, last + 1)
        if wanted := {(each.digest, each.number) for each in mm_inputs if not self._encoder.is_cached(each)}:
            job = self._tiles.jobs[sequence.job.id]
            self._scheduler.wait(sequence, "media")
            job.pending = self._threads.submit(self._tiles.cut, job.media, wanted)
            job.pending.add_done_callback(lambda done: self._inbox.call_soon(self._finish, sequence, job, done))

    def release(self, job_id: str) -> None:
        if (job := self._tiles.jobs.pop(job_id, None)) and job.pending:
            job.pending.cancel()

    def flush(self) -> None:
        self._encoder.clear_cache()

    def _finish(self, sequence: Sequence, job: _JobMedia, done: Future[_Tiles]) -> None:
        job.pending = None
        self._scheduler.wake(sequence, "media")
        try:
            if not done.cancelled():
                job.tiles = done.result()
        except RequestError as error:
            self._scheduler.fail(sequence, Failed.of(error))
