"""Finds a checkpoint's processor by its architecture."""

from baton.api.files import Files
from baton.api.vision.llava import LlavaNextProcessor, LlavaProcessor
from baton.api.vision.processor import Processor
from baton.api.vision.smolvlm import SmolProcessor
from baton.core.families import Vision

_PROCESSORS: dict[str, type[Processor]] = {
    "idefics3": SmolProcessor,
    "smolvlm": SmolProcessor,
    "llava": LlavaProcessor,
    "llava_next": LlavaNextProcessor,
}


def processor_for(vision: Vision, files: Files, placeholder: str = "") -> Processor:
    return _PROCESSORS[vision.model_type](vision, files, placeholder)
