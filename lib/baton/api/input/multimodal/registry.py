"""Finds a checkpoint's multimodal processor by its model type."""

from baton.api.input.model_files import Files
from baton.api.input.multimodal.llava import LlavaNextProcessor, LlavaProcessor
from baton.api.input.multimodal.processor import MultimodalProcessor
from baton.api.input.multimodal.smolvlm import SmolVLMProcessor
from baton.config.hf_config import VisionConfig

_PROCESSORS: dict[str, type[MultimodalProcessor]] = {
    "idefics3": SmolVLMProcessor,
    "smolvlm": SmolVLMProcessor,
    "llava": LlavaProcessor,
    "llava_next": LlavaNextProcessor,
}


def processor_for(vision: VisionConfig, files: Files, placeholder: str = "") -> MultimodalProcessor:
    return _PROCESSORS[vision.model_type](vision, files, placeholder)
