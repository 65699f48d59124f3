"""The base class of multimodal processors. Sizes are rounded as in transformers, or the token counts would differ."""

import hashlib
import threading
from abc import ABC, abstractmethod
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from PIL.Image import Image, Resampling

from baton.api.input.model_files import Files, read_json
from baton.api.input.multimodal import images, videos
from baton.api.input.multimodal.attachments import MediaKind, media_error
from baton.api.input.multimodal.images import Size
from baton.config.hf_config import VisionConfig
from baton.protocol.job import Media, PlaceholderRange
from baton.utils.parsing import convert

_MAX_CHECKED_IMAGES = 4096  # remembered, because a conversation repeats its images in every turn

Edge = Annotated[int, Meta(ge=1, le=4096)]
Channels = float | tuple[float, float, float]
PromptReplacement = tuple[str, list[PlaceholderRange]]  # an attachment's text, which has a placeholder for each range


class FrameSampling(Struct, frozen=True):
    fps: Annotated[float, Meta(gt=0, le=60)] = 1
    max_frames: Annotated[int, Meta(ge=1, le=256)] = 64


class ProcessorSettings(Struct, frozen=True):
    """The fields of preprocessor_config.json. Each model family has its own defaults for some."""

    size: Edge | dict[str, Edge | None]
    resample: Resampling
    image_mean: Channels
    image_std: Channels
    video_sampling: FrameSampling = FrameSampling()
    do_resize: bool = True
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    do_image_splitting: bool = True
    do_pad: bool = False
    image_processor_type: str = ""

    def edge(self, name: str) -> int | None:
        return self.size.get(name) if isinstance(self.size, dict) else self.size


class MediaInfo(NamedTuple):
    text: str
    media: Media  # its placeholder ranges have no start yet
    video_pixels: int


class MultimodalProcessor(ABC):
    defaults: dict[str, Any]

    def __init__(self, vision: VisionConfig, files: Files, placeholder: str = "") -> None:
        """`placeholder` is the image token's text."""
        saved = read_json(files, "processor_config.json").get("image_processor")
        saved = saved if isinstance(saved, dict) else read_json(files, "preprocessor_config.json")
        given = {name: value for name, value in saved.items() if value is not None}
        self.settings = convert(self.defaults | given, ProcessorSettings, "preprocessor_config.json")
        self.vision, self.placeholder = vision, placeholder
        self._tile_size = vision.vision_config.image_size
        self._digest = hashlib.sha256(msgspec.json.encode(self.settings, order="deterministic")).digest()
        self._checked, self._lock = dict[bytes, None](), threading.Lock()

    def inspect(self, kind: MediaKind, content: bytes) -> MediaInfo:
        """Work out an attachment's prompt text, token counts and hash, without decoding any pixels."""
        frames, pixels = list[int](), 0
        if kind == "image":
            text, ranges = self._replacement(images.measure(content))
        else:
            video, sampling = videos.measure(content), self.settings.video_sampling
            frames, pixels = video.sample(sampling.fps, sampling.max_frames), video.pixels
            text, ranges = self._video_text(video, frames), [PlaceholderRange(self.vision.tile_tokens)] * len(frames)
        return MediaInfo(text, Media(content, self._digest_of(content, frames), ranges, frames), pixels)

    def check_decodes(self, media: Media) -> None:
        """Decode an image to check that it is not damaged, unless it was checked recently."""
        if not media.frames and media.digest not in self._checked:
            images.decode(media.content)
            with self._lock:
                self._checked[media.digest] = None
                if len(self._checked) > _MAX_CHECKED_IMAGES:
                    del self._checked[next(iter(self._checked))]

    def tiles(self, media: Media) -> list[list[Image]]:
        """Decode the media, and return the tiles of each of its placeholder ranges."""
        if self._digest_of(media.content, media.frames) != media.digest:
            raise media_error("was measured with other settings than this worker's preprocessor_config.json")
        if media.frames:
            return [self._frame_tiles(frame) for frame in videos.decode(media.content, media.frames)]
        return self._image_tiles(images.decode(media.content))

    def video_part(self) -> dict[str, str]:
        """The message part that makes the chat template write the placeholder for a video."""
        return {"type": "image"}

    @abstractmethod
    def _replacement(self, size: Size) -> PromptReplacement: ...

    @abstractmethod
    def _image_tiles(self, image: Image) -> list[list[Image]]: ...

    @abstractmethod
    def _frame_tiles(self, image: Image) -> list[Image]: ...

    def _video_text(self, video: videos.VideoInfo, frames: list[int]) -> str:
        return self.placeholder * len(frames)

    def _resized(self, image: Image, size: Size | None = None) -> Image:
        """Resize to `size`, or by default to one tile."""
        return image.resize(size or (self._tile_size, self._tile_size), self.settings.resample)

    def _split_tiles(self, image: Image) -> list[Image]:
        edge = self._tile_size
        corners = [(left, top) for top in range(0, image.height, edge) for left in range(0, image.width, edge)]
        return [image.crop((left, top, left + edge, top + edge)) for left, top in corners]

    def _digest_of(self, content: bytes, frames: list[int]) -> bytes:
        digest = hashlib.sha256(self._digest + msgspec.json.encode(frames))
        digest.update(content)
        return digest.digest()
