"""Short videos. The API counts their frames from the container, and only the worker decodes them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from PIL import Image

from baton.api.input.multimodal.attachments import media_error
from baton.api.input.multimodal.images import MAX_PIXELS, check_size

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

MAX_FRAMES = 7200
MAX_ALL_PIXELS = 4 * 10**9  # of all the frames of a request's videos, which is a minute of 1080p
# Other formats are playlists, which could name a file or a host.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}


class VideoInfo(NamedTuple):
    frames: int
    rate: float  # frames per second
    pixels: int  # the total that a decoder must process

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def sample(self, rate: float, max_frames: int) -> list[int]:
        """Pick evenly spaced frames, first to last. A video too long for the rate loses a second at each end."""
        count, first, last = max(1, min(round(rate * self.seconds), max_frames)), 0, self.frames - 1
        if self.seconds - 2 > max_frames * rate:
            first, last = int(self.rate), min(last, int(self.frames - self.rate))
        return sorted({first + (last - first) * index // max(1, count - 1) for index in range(count)})


def measure(content: bytes) -> VideoInfo:
    with _open(content) as (container, stream):
        check_size((stream.width, stream.height))
        stored = shown = 0
        for packet in container.demux(stream):
            stored += bool(packet.size) and not packet.is_corrupt
            shown += bool(packet.size) and not packet.is_discard  # an editor may have trimmed it without encoding it
            if stored > MAX_FRAMES or stored * stream.width * stream.height > MAX_ALL_PIXELS:
                raise media_error(f"is too long: the limit is {MAX_FRAMES:,} frames and {MAX_ALL_PIXELS:,} pixels")
        if not shown or stored < stream.frames:
            raise media_error(f"is cut off after {stored} frames")
        rate = float(stream.average_rate or stream.guessed_rate or 24)
        return VideoInfo(shown, rate, stored * stream.width * stream.height)


def decode(content: bytes, wanted: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the wanted frames upright, as a player would show them."""
    with _open(content) as (container, stream):
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        pixels = 0
        for index, frame in enumerate(container.decode(stream)):
            if (pixels := pixels + frame.width * frame.height) > MAX_ALL_PIXELS:  # frames may grow along the way
                break
            if index in wanted:
                check_size((frame.width, frame.height))
                yield frame.to_image().rotate(frame.rotation, expand=True)
            if index == wanted[-1]:
                return
    raise media_error("is damaged: its frames are not those that its container lists")


@contextmanager
def _open(content: bytes) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    try:
        import av
    except ImportError:
        raise media_error("cannot be read: install Baton with its [video] extra, on routers and workers") from None
    try:
        with av.open(io.BytesIO(content), "r", container_options=_CONTAINERS, metadata_errors="ignore") as container:
            if not (streams := container.streams.video) or not streams[0].codec_context:
                raise media_error("has no picture that can be decoded")
            yield container, streams[0]
    except (av.FFmpegError, OSError, ValueError):
        raise media_error("is none of MP4, MOV, WebM, Matroska and AVI, or is cut off or damaged") from None
