"""From a prompt with a placeholder for each attachment to one with a token for each row of its embeddings."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec import structs

from baton.api.errors import invalid
from baton.api.input.multimodal import images, videos
from baton.api.input.multimodal.attachments import MAX_MEDIA_BYTES, Attachment, refusal
from baton.api.input.multimodal.processor import MultimodalProcessor
from baton.protocol.job import Media, PlaceholderRange
from baton.utils.errors import RequestError, prompt_too_long

_SOUND_IMAGES = 4096  # that are remembered, since a conversation repeats its images in every turn

Encode = Callable[[str, bool], list[int]]  # with whether it is a whole prompt


class Soundness:
    """Decodes an image to see that it is whole, unless it has done so lately."""

    def __init__(self) -> None:
        self._known: dict[bytes, None] = {}
        self._lock = threading.Lock()

    def check(self, media: Media) -> None:
        if media.frames or media.digest in self._known:
            return
        images.decode(media.content)
        with self._lock:
            self._known[media.digest] = None
            if len(self._known) > _SOUND_IMAGES:
                del self._known[next(iter(self._known))]


@dataclass
class Viewer:
    """For one request, which may have several prompts."""

    processor: MultimodalProcessor
    soundness: Soundness
    fetched: Mapping[str, bytes]
    _bytes: int = 0
    _video_pixels: int = 0

    def read(
        self, prompt: str | list[int], attachments: Sequence[Attachment], encode: Encode, limit: int, param: str
    ) -> tuple[list[int], list[Media]]:
        texts, media = [], []
        for number, attachment in enumerate(attachments, 1):
            with _about(attachment, number, param):
                text, surveyed, pixels = self.processor.survey(attachment.kind, self._content(attachment))
                self._video_pixels += pixels
                if self._video_pixels > videos.MAX_ALL_PIXELS:
                    raise refusal(f"takes the request's videos past {videos.MAX_ALL_PIXELS:,} pixels in all")
            texts.append(text)
            media.append(surveyed)
        views = [view for each in media for view in each.views]
        tokens = self._expanded(prompt, texts, views, encode, param)
        if len(tokens) >= limit:
            raise prompt_too_long(len(tokens), limit, param)
        for number, (attachment, each) in enumerate(zip(attachments, media, strict=True), 1):
            with _about(attachment, number, param):
                self.soundness.check(each)
        placed = self._placed(tokens, views, param)
        return tokens, [structs.replace(each, views=[next(placed) for _ in each.views]) for each in media]

    def _content(self, attachment: Attachment) -> bytes:
        content = self.fetched[attachment.url] if attachment.is_remote else attachment.inline_content()
        self._bytes += len(content)
        if self._bytes > MAX_MEDIA_BYTES:
            raise refusal(f"takes the request's files past {MAX_MEDIA_BYTES >> 20} MiB in all")
        return content

    def _expanded(
        self, prompt: str | list[int], texts: list[str], views: list[PlaceholderRange], encode: Encode, param: str
    ) -> list[int]:
        token, placeholder = self.processor.vision.image_token_id, self.processor.placeholder
        count = prompt.count(placeholder) if isinstance(prompt, str) else prompt.count(token)
        if count != len(texts):
            if isinstance(prompt, list) and count == sum(view.length for view in views):
                return prompt  # as transformers' processor has expanded it
            reason = (
                f"the prompt has {placeholder} {count} times, and needs it once for each of {len(texts)} attachments"
            )
            raise invalid(param, reason)
        if isinstance(prompt, str):
            parts = zip(prompt.split(placeholder), [*texts, ""], strict=True)
            brief = encode("".join(before + text for before, text in parts), True)
        else:
            encoded = (encode(text, False) for text in texts)
            brief = [it for each in prompt for it in (next(encoded) if each == token else [each])]
        if brief.count(token) != len(views):
            raise invalid(param, f"the tokenizer does not keep {placeholder} as one token")
        lengths = (view.length for view in views)
        return [it for each in brief for it in [each] * (next(lengths) if each == token else 1)]

    def _placed(self, tokens: list[int], views: list[PlaceholderRange], param: str) -> Iterator[PlaceholderRange]:
        token, end = self.processor.vision.image_token_id, 0
        for view in views:
            end = (start := tokens.index(token, end)) + view.length
            if tokens[start:end].count(token) < view.length:
                raise invalid(param, f"the image tokens from position {start} on must be a run of {view.length}")
            yield structs.replace(view, start=start)


@contextmanager
def _about(attachment: Attachment, number: int, param: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise invalid(param, f"attachment {number} ({attachment.kind}) {error.message}") from None
