"""Expands each attachment's placeholder in a prompt to one token for each of its embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec import structs

from baton.api.errors import invalid
from baton.api.input.multimodal import videos
from baton.api.input.multimodal.attachments import MAX_MEDIA_BYTES, Attachment, media_error
from baton.api.input.multimodal.processor import MultimodalProcessor
from baton.protocol.job import Media, PlaceholderRange
from baton.utils.errors import RequestError, prompt_too_long

Encode = Callable[[str, bool], list[int]]  # the flag says whether the text is a full prompt


@dataclass
class PlaceholderExpander:
    """Serves one request, which may have several prompts, and enforces that request's media limits."""

    processor: MultimodalProcessor
    fetched: Mapping[str, bytes]
    _bytes: int = 0
    _video_pixels: int = 0

    def expand(
        self, prompt: str | list[int], attachments: Sequence[Attachment], encode: Encode, limit: int, param: str
    ) -> tuple[list[int], list[Media]]:
        texts, media = [], []
        for number, attachment in enumerate(attachments, 1):
            with _naming_attachment(attachment, number, param):
                text, item, pixels = self.processor.inspect(attachment.kind, self._content(attachment))
                self._video_pixels += pixels
                if self._video_pixels > videos.MAX_ALL_PIXELS:
                    raise media_error(f"takes the request's videos past {videos.MAX_ALL_PIXELS:,} pixels in all")
            texts.append(text)
            media.append(item)
        ranges = [span for each in media for span in each.views]
        tokens = self._expanded(prompt, texts, ranges, encode, param)
        if len(tokens) >= limit:
            raise prompt_too_long(len(tokens), limit, param)
        for number, (attachment, each) in enumerate(zip(attachments, media, strict=True), 1):
            with _naming_attachment(attachment, number, param):
                self.processor.check_decodes(each)
        located = self._locate(tokens, ranges, param)
        return tokens, [structs.replace(each, views=[next(located) for _ in each.views]) for each in media]

    def _content(self, attachment: Attachment) -> bytes:
        content = self.fetched[attachment.url] if attachment.is_remote else attachment.inline_content()
        self._bytes += len(content)
        if self._bytes > MAX_MEDIA_BYTES:
            raise media_error(f"takes the request's files past {MAX_MEDIA_BYTES >> 20} MiB in all")
        return content

    def _expanded(
        self, prompt: str | list[int], texts: list[str], ranges: list[PlaceholderRange], encode: Encode, param: str
    ) -> list[int]:
        token, placeholder = self.processor.vision.image_token_id, self.processor.placeholder
        count = prompt.count(placeholder) if isinstance(prompt, str) else prompt.count(token)
        if count != len(texts):
            if isinstance(prompt, list) and count == sum(span.length for span in ranges):
                return prompt  # already expanded, as by transformers' processor
            raise invalid(param, f"the prompt has {placeholder} {count} times, but has {len(texts)} attachments")
        if isinstance(prompt, str):
            parts = zip(prompt.split(placeholder), [*texts, ""], strict=True)
            unexpanded = encode("".join(before + text for before, text in parts), True)
        else:
            encoded = (encode(text, False) for text in texts)
            unexpanded = [it for each in prompt for it in (next(encoded) if each == token else [each])]
        if unexpanded.count(token) != len(ranges):
            raise invalid(param, f"the tokenizer does not keep {placeholder} as one token")
        lengths = (span.length for span in ranges)
        return [it for each in unexpanded for it in [each] * (next(lengths) if each == token else 1)]

    def _locate(self, tokens: list[int], ranges: list[PlaceholderRange], param: str) -> Iterator[PlaceholderRange]:
        token, end = self.processor.vision.image_token_id, 0
        for span in ranges:
            end = (start := tokens.index(token, end)) + span.length
            if tokens[start:end].count(token) < span.length:
                raise invalid(param, f"the image tokens from position {start} on must be a run of {span.length}")
            yield structs.replace(span, start=start)


@contextmanager
def _naming_attachment(attachment: Attachment, number: int, param: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise invalid(param, f"attachment {number} ({attachment.kind}) {error.message}") from None
