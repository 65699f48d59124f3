"""What every family's processor shares. Sizes are rounded as transformers rounds them, or the tokens would differ."""

import hashlib
from abc import ABC, abstractmethod
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct
from PIL.Image import Image, Resampling

from baton.api.input.model_files import Files, read_json
from baton.api.input.multimodal import images, videos
from baton.api.input.multimodal.attachments import Kind, refusal
from baton.api.input.multimodal.images import Size
from baton.config.hf_config import VisionConfig
from baton.protocol.job import Media, PlaceholderRange
from baton.utils.parsing import convert

Edge = Annotated[int, Meta(ge=1, le=4096)]
Colours = float | tuple[float, float, float]


class FrameSampling(Struct, frozen=True):
    fps: Annotated[float, Meta(gt=0, le=60)] = 1
    max_frames: Annotated[int, Meta(ge=1, le=256)] = 64


class Settings(Struct, frozen=True):
    """Named as in preprocessor_config.json. A family has its own defaults for some."""

    size: Edge | dict[str, Edge | None]
    resample: Resampling
    image_mean: Colours
    image_std: Colours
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


class Layout(NamedTuple):
    text: str  # which takes an attachment's place, and has one placeholder for each view
    views: list[PlaceholderRange]


class Survey(NamedTuple):
    text: str
    media: Media  # whose views have yet to be placed
    video_pixels: int


class MultimodalProcessor(ABC):
    defaults: dict[str, Any]

    def __init__(self, vision: VisionConfig, files: Files, placeholder: str = "") -> None:
        """`placeholder` is the image token's text."""
        saved = read_json(files, "processor_config.json").get("image_processor")
        saved = saved if isinstance(saved, dict) else read_json(files, "preprocessor_config.json")
        given = {name: value for name, value in saved.items() if value is not None}
        self.settings = convert(self.defaults | given, Settings, "preprocessor_config.json")
        self.vision, self.placeholder = vision, placeholder
        self._edge = vision.vision_config.image_size
        self._digest = hashlib.sha256(msgspec.json.encode(self.settings, order="deterministic")).digest()

    def survey(self, kind: Kind, content: bytes) -> Survey:
        """It decodes no pixel."""
        frames, pixels = list[int](), 0
        if kind == "image":
            layout = self._layout(images.measure(content))
        else:
            clip, sampling = videos.measure(content), self.settings.video_sampling
            frames, pixels = clip.sample(sampling.fps, sampling.max_frames), clip.pixels
            layout = Layout(self._video_text(clip, frames), [PlaceholderRange(self.vision.tile_tokens)] * len(frames))
        return Survey(layout.text, Media(content, self._digest_of(content, frames), layout.views, frames), pixels)

    def tiles(self, media: Media) -> list[list[Image]]:
        """Of each view."""
        if self._digest_of(media.content, media.frames) != media.digest:
            raise refusal("was counted by other settings than this worker's preprocessor_config.json")
        if media.frames:
            return [self._frame(frame) for frame in videos.decode(media.content, media.frames)]
        return self._cut(images.decode(media.content))

    def video_part(self) -> dict[str, str]:
        """What makes the chat template write the placeholder where a video goes."""
        return {"type": "image"}

    @abstractmethod
    def _layout(self, size: Size) -> Layout: ...

    @abstractmethod
    def _cut(self, image: Image) -> list[list[Image]]: ...

    @abstractmethod
    def _frame(self, image: Image) -> list[Image]: ...

    def _video_text(self, clip: videos.Clip, frames: list[int]) -> str:
        return self.placeholder * len(frames)

    def _resized(self, image: Image, size: Size | None = None) -> Image:
        """By default, to one tile."""
        return image.resize(size or (self._edge, self._edge), self.settings.resample)

    def _squares(self, image: Image) -> list[Image]:
        edge = self._edge
        corners = [(left, top) for top in range(0, image.height, edge) for left in range(0, image.width, edge)]
        return [image.crop((left, top, left + edge, top + edge)) for left, top in corners]

    def _digest_of(self, content: bytes, frames: list[int]) -> bytes:
        digest = hashlib.sha256(self._digest + msgspec.json.encode(frames))
        digest.update(content)
        return digest.digest()
