"""SmolVLM and Idefics3: an image is a grid of tiles followed by one global tile, each with its own placeholder."""

from datetime import timedelta

from PIL.Image import Image, Resampling

from baton.api.input.multimodal.images import Size
from baton.api.input.multimodal.processor import MultimodalProcessor, PromptReplacement
from baton.api.input.multimodal.videos import VideoInfo
from baton.protocol.job import PlaceholderRange

_BOUNDARY = "<fake_token_around_image>"
_LONGEST_EDGE = 4096
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "- - twenty thirty forty fifty sixty seventy eighty ninety"


class SmolVLMProcessor(MultimodalProcessor):
    defaults = {"size": 1456, "resample": Resampling.LANCZOS.value, "image_mean": 0.5, "image_std": 0.5}  # noqa: RUF012

    def video_part(self) -> dict[str, str]:
        return {"type": "text", "text": self.placeholder}  # a video's text starts with a sentence

    def _replacement(self, size: Size) -> PromptReplacement:
        columns, rows = (side // self._tile_size for side in self._tiled(self._scaled(size)))
        tile_range = PlaceholderRange(self.vision.tile_tokens)
        if rows * columns == 1:
            return self._global_tile(), [tile_range]
        lines = (
            "".join(f"{_BOUNDARY}<row_{row}_col_{column}>{self.placeholder}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        )
        return "\n".join([*lines, "", self._global_tile()]), [tile_range] * (rows * columns + 1)

    def _image_tiles(self, image: Image) -> list[list[Image]]:
        image = self._resized(image, self._scaled(image.size))
        tiles = self._split_tiles(image := self._resized(image, self._tiled(image.size)))
        return [[each] for each in tiles + ([self._resized(image)] if len(tiles) > 1 else [])]

    def _frame_tiles(self, image: Image) -> list[Image]:
        return [self._resized(self._resized(image, self._scaled(image.size)))]

    def _video_text(self, video: VideoInfo, frames: list[int]) -> str:
        """The wording that SmolVLM2 was trained on."""
        count, length = in_words(len(frames)), timedelta(seconds=int(video.seconds))
        text = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
        for minutes, seconds in (divmod(int(frame / video.rate), 60) for frame in frames):
            text += f"\nFrame from {minutes:02}:{seconds:02}:{self._global_tile()}"
        return text + "\n\n"

    def _global_tile(self) -> str:
        return f"{_BOUNDARY}<global-img>{self.placeholder}{_BOUNDARY}"

    def _scaled(self, size: Size) -> Size:
        if not self.settings.do_resize:
            return _with_longest(size, min(max(size), _LONGEST_EDGE)) if max(size) > _LONGEST_EDGE else size
        if not (longest := self.settings.edge("longest_edge")):
            return self.settings.edge("width") or self._tile_size, self.settings.edge("height") or self._tile_size
        width, height = _with_longest(size, longest)
        return (width, max(1, height + height % 2)) if size[0] >= size[1] else (max(1, width + width % 2), height)

    def _tiled(self, size: Size) -> Size:
        """The size, stretched to a whole number of tiles."""
        edge = self._tile_size
        if not self.settings.do_image_splitting:
            return edge, edge
        width, height = (max(1, -(-side // edge)) * edge for side in _with_longest(size, -(-max(size) // edge) * edge))
        return width, height


def _with_longest(size: Size, longest: int) -> Size:
    ratio = size[0] / size[1]
    return (longest, int(longest / ratio)) if ratio >= 1 else (int(longest * ratio), longest)


def in_words(number: int) -> str:
    if number < 20:
        return _ONES.split()[number]
    if number < 100:
        return _TENS.split()[number // 10] + (f"-{in_words(number % 10)}" if number % 10 else "")
    return f"{in_words(number // 100)} hundred" + (f" and {in_words(number % 100)}" if number % 100 else "")
