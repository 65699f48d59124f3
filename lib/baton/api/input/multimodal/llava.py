"""LLaVA uses an image's center crop as one tile. LLaVA-NeXT uses the whole image as one tile, and then a grid."""

import math

from PIL import Image as images
from PIL.Image import Image, Resampling

from baton.api.input.multimodal.images import Size
from baton.api.input.multimodal.processor import MultimodalProcessor, PromptReplacement
from baton.protocol.job import PlaceholderRange

_LARGEST_SQUARE = 8192  # the largest square that a long image is padded to


class LlavaProcessor(MultimodalProcessor):
    defaults = {  # noqa: RUF012
        "size": 224,
        "resample": Resampling.BICUBIC.value,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "video_sampling": {"max_frames": 6},  # of 576 tokens each, in a context of 4,096
    }

    def _replacement(self, size: Size) -> PromptReplacement:
        return self.placeholder, [PlaceholderRange(self.vision.tile_tokens)]

    def _image_tiles(self, image: Image) -> list[list[Image]]:
        return [self._frame_tiles(image)]

    def _frame_tiles(self, image: Image) -> list[Image]:
        settings, edge = self.settings, self._tile_size
        if settings.do_pad and settings.image_processor_type.startswith("LlavaImageProcessor"):
            mean = settings.image_mean if isinstance(settings.image_mean, tuple) else (settings.image_mean,) * 3
            image = image.reduce(-(-max(image.size) // _LARGEST_SQUARE))
            image = _centered(image, (max(image.size),) * 2, tuple(int(255 * part) for part in mean))
        if shortest := settings.edge("shortest_edge"):
            width, height = (int(shortest * side / min(image.size)) for side in image.size)
        else:
            width, height = settings.edge("width") or edge, settings.edge("height") or edge
        left, top = (width - edge) // 2, (height - edge) // 2
        return [self._resized(image, (width, height)).crop((left, top, left + edge, top + edge))]


class LlavaNextProcessor(LlavaProcessor):
    def _replacement(self, size: Size) -> PromptReplacement:
        columns, rows = (side // self._tile_size for side in self._best_resolution(size))
        across, down = (count * self.vision.vision_config.side for count in (columns, rows))
        top = left = 0
        if size[0] / size[1] > across / down:
            top = (down - int(round(size[1] * (across / size[0]), 7))) // 2
        else:
            left = (across - int(round(size[0] * (down / size[1]), 7))) // 2
        length = self.vision.tile_tokens + (down - 2 * top) * (across - 2 * left + 1)  # plus a newline token per row
        return self.placeholder, [PlaceholderRange(length, grid=(rows, columns), margins=(top, left))]

    def _image_tiles(self, image: Image) -> list[list[Image]]:
        canvas = self._best_resolution(image.size)
        scale = min(target / original for target, original in zip(canvas, image.size, strict=True))
        width, height = (min(math.ceil(side * scale), limit) for side, limit in zip(image.size, canvas, strict=True))
        return [[self._resized(image), *self._split_tiles(_centered(self._resized(image, (width, height)), canvas))]]

    def _best_resolution(self, size: Size) -> Size:
        """The grid that keeps the most of the image's pixels. Ties go to the smallest."""

        def fit(canvas: Size) -> tuple[int, int]:
            scale = min(canvas[0] / size[0], canvas[1] / size[1])
            return min(int(size[0] * scale) * int(size[1] * scale), size[0] * size[1]), -canvas[0] * canvas[1]

        return max(((width, height) for height, width in self.vision.image_grid_pinpoints), key=fit)


def _centered(image: Image, size: Size, color: tuple[int, ...] = (0, 0, 0)) -> Image:
    canvas = images.new("RGB", size, color)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas
