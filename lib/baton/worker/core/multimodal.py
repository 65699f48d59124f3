"""Either role, with images. A thread cuts them into tiles, and only those that no cache and no peer stands in for."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from baton.api.input.multimodal.processor import MultimodalProcessor
from baton.engine.executor.multimodal import MultimodalEncoder
from baton.engine.loop import Engine
from baton.engine.plan import MultimodalInput
from baton.engine.scheduler.sequence import Sequence
from baton.protocol.job import Failed, Media
from baton.protocol.wire import Dispatch
from baton.utils.errors import RequestError
from baton.worker.core.connector import Role, WrappedRole

_TILES = "tiles"

_Tiles = dict[tuple[bytes, int], list[Image]]  # by digest and view


@dataclass
class _Seen:
    """Its tiles are those of an admitted prompt, so the KV pool bounds them."""

    media: list[Media]
    tiles: _Tiles = field(default_factory=dict)
    cutting: Future[_Tiles] | None = None


class SeeingRole(WrappedRole):
    def __init__(
        self, role: Role, engine: Engine, mm_encoder: MultimodalEncoder, processor: MultimodalProcessor, page_size: int
    ) -> None:
        super().__init__(role)
        self._engine, self._eyes, self._processor, self._page_size = engine, mm_encoder, processor, page_size
        self._jobs: dict[str, _Seen] = {}
        self._threads = ThreadPoolExecutor(2, "tiles")
        mm_encoder.pixels = self._pixels

    def submit(self, dispatch: Dispatch) -> Sequence:
        if dispatch.job.media:
            self._jobs[dispatch.job.id] = _Seen(dispatch.job.media)
        return self._role.submit(dispatch)

    def close(self, job_id: str) -> None:
        self._role.close(job_id)
        if (seen := self._jobs.pop(job_id, None)) and seen.cutting:
            seen.cutting.cancel()

    def admitted(self, sequence: Sequence) -> None:
        self._role.admitted(sequence)
        first, last = sequence.computed, len(sequence.tokens) - 1
        if sequence.remote:  # This worker runs the last token, and further choices compute its whole page again.
            first = last - last % self._page_size if len(sequence.job.choices) > 1 else last
        mm_inputs = sequence.mm_inputs(first, last + 1)
        if wanted := {(each.digest, each.number) for each in mm_inputs if not self._eyes.knows(each)}:
            seen = self._jobs[sequence.job.id]
            sequence.waits.add(_TILES)
            seen.cutting = self._threads.submit(self._cut, seen.media, wanted)
            seen.cutting.add_done_callback(lambda _: self._engine.call_soon(self._take, sequence, seen))

    def _take(self, sequence: Sequence, seen: _Seen) -> None:
        cutting, seen.cutting = seen.cutting, None
        sequence.waits.remove(_TILES)
        try:
            if cutting and not cutting.cancelled():
                seen.tiles = cutting.result()
        except RequestError as error:
            self._engine.scheduler.fail(sequence, Failed.of(error))

    def _cut(self, media: list[Media], wanted: set[tuple[bytes, int]]) -> _Tiles:
        tiles: _Tiles = {}
        for each in {each.digest: each for each in media if any(each.digest == key[0] for key in wanted)}.values():
            try:
                cut = self._processor.tiles(each)
            except RequestError as error:
                raise RequestError(error.code, f"An image or video {error.message}.") from None
            if len(cut) != len(each.views):
                raise RequestError("invalid_request", "An image is not of the size that its header states.")
            tiles |= {(each.digest, number): view for number, view in enumerate(cut) if (each.digest, number) in wanted}
        return tiles

    def _pixels(self, sight: MultimodalInput) -> NDArray[np.float32]:
        key = sight.digest, sight.number
        holders = [seen for seen in self._jobs.values() if any(each.digest == sight.digest for each in seen.media)]
        found = [seen.tiles.pop(key) for seen in holders if key in seen.tiles]
        if not found:  # as after a retraction. The engine's own thread cuts this view, and those that follow it.
            media = next(each for each in holders[0].media if each.digest == sight.digest)
            later = {(sight.digest, number) for number in range(sight.number, len(media.views))}
            holders[0].tiles |= self._cut([media], later)
            found = [holders[0].tiles.pop(key)]
        settings = self._processor.settings
        pixels = np.stack([np.asarray(tile) for tile in found[0]]).astype(np.float32)
        if settings.do_rescale:
            pixels *= settings.rescale_factor
        if settings.do_normalize:
            pixels -= np.array(settings.image_mean, np.float32)
            pixels /= np.array(settings.image_std, np.float32)
        return pixels.transpose(0, 3, 1, 2)
