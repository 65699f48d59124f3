"""Tiny vision checkpoints, pictures and videos made on the spot, and what transformers makes of them."""

import base64
import functools
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from tests.support.checkpoints import SPECIAL_TOKENS, TINY, byte_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = TINY["vocab_size"]
EDGE = 32
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FAMILIES = ["idefics3", "llava", "llava with siglip", "llava_next"]
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"image_size": EDGE, "patch_size": 4}
_GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def tiny_vision_checkpoint(folder, family, seed=0):
    import torch
    import transformers

    tokenizer = byte_tokenizer()
    cells = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *cells], special_tokens=True)
    tokenizer.pad_token = SPECIAL_TOKENS[0]
    text = TINY | {"model_type": "llama", "vocab_size": 320, "pad_token_id": 0}
    square = {"height": EDGE, "width": EDGE}
    clip = {"size": {"shortest_edge": EDGE}, "crop_size": square}
    counting = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    if family == "idefics3":
        config = transformers.Idefics3Config(
            text_config=text, vision_config=_TOWER, image_token_id=IMAGE_TOKEN, pad_token_id=0
        )
        images = transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 96}, max_image_size={"longest_edge": EDGE}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16, chat_template=TEMPLATE)
    else:
        shape = {"text_config": text, "vision_config": _TOWER | {"model_type": "clip_vision_model"}}
        images = transformers.LlavaImageProcessorPil(**clip)
        if family == "llava with siglip":
            shape = {"text_config": text | {"model_type": "qwen2"}, "vision_feature_layer": [-1, 1]}
            shape |= {"vision_config": _TOWER | {"model_type": "siglip_vision_model"}}
            counting |= {"vision_feature_select_strategy": "full", "num_additional_image_tokens": 0}
            shape["vision_feature_select_strategy"] = "full"
            images = transformers.SiglipImageProcessorPil(size=square)
        if family == "llava with granite":
            multipliers = {"embedding_multiplier": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
            shape["text_config"] = text | {"model_type": "granite"} | multipliers
        kind = "LlavaNext" if family == "llava_next" else "Llava"
        if family == "llava_next":
            shape["image_grid_pinpoints"] = _GRIDS
            images = transformers.LlavaNextImageProcessorPil(**clip, image_grid_pinpoints=_GRIDS)
        config = getattr(transformers, f"{kind}Config")(**shape, image_token_index=IMAGE_TOKEN)
        processor = getattr(transformers, f"{kind}Processor")(images, tokenizer, chat_template=TEMPLATE, **counting)
    model, generator = transformers.AutoModelForImageTextToText.from_config(config), torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data = 0.2 * noise + ("norm" in name and name.endswith("weight"))
        else:
            parameter.data = noise / parameter[0].numel() ** 0.5
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def with_preprocessing(source, folder, **settings):
    """The same checkpoint, with other settings in its preprocessor_config.json."""
    for path in source.iterdir():
        if path.name == "preprocessor_config.json":
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | settings))
        elif path.is_file():
            (folder / path.name).symlink_to(path.resolve())
    return folder


def picture(width, height, seed=0):
    """Smooth, so that a lossy format keeps it, and like no turn or mirror image of itself."""
    patches = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BILINEAR)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def video(frames, rate=2, container="mp4", codec="libx264", rotation=0, **options):
    import av

    with av.open(file := io.BytesIO(), "w", container, options) as output:
        stream = output.add_stream(codec, rate, {"qmax": "4"} if codec == "mpeg4" else {})
        stream.width, stream.height = frames[0].size
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in [*map(av.VideoFrame.from_image, frames), None]:
            output.mux(stream.encode(frame))
    return file.getvalue()


def frames_of(content):
    import av

    with av.open(io.BytesIO(content)) as container:
        return [frame.to_image() for frame in container.decode(video=0)]


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content if isinstance(content, bytes) else saved(content)).decode()}"


def asking(*parts):
    """Messages as OpenAI's clients send them. Bytes are a video."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        kind = "video_url" if isinstance(each, bytes) else "image_url"
        return {"type": kind, kind: {"url": data_url(each)}}

    return [{"role": "user", "content": list(map(part, parts))}]


@functools.lru_cache(maxsize=8)
def reference_processor(folder):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(folder)


def reference_inputs(folder, *parts, **options):
    processor = reference_processor(folder)
    content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [each for each in parts if not isinstance(each, str)]
    return processor(text=text, images=images or None, return_tensors="pt", **options)


def reference_video_inputs(folder, content, wanted, rate, question):
    """SmolVLM's own video processor needs torchvision, so its text and the frames' pixels are made apart."""
    from types import SimpleNamespace

    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor
    from transformers.video_utils import VideoMetadata

    processor, frames = reference_processor(folder), frames_of(content)
    facts = VideoMetadata(len(frames), rate, duration=len(frames) / rate, frames_indices=wanted)
    marks = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    stand_in = SimpleNamespace(image_seq_len=processor.image_seq_len, global_image_token="<global-img>", **marks)
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=DEFAULT_CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False
    ).replace("<video>", SmolVLMProcessor.replace_video_token(stand_in, {"video_metadata": [facts]}, 0))
    pixels = processor.image_processor([frames[each] for each in wanted], do_image_splitting=False, return_tensors="pt")
    return {**processor.tokenizer(text, return_tensors="pt", return_token_type_ids=False), **pixels}


def reference_answer(folder, inputs, count):
    """Greedy, in float32: its tokens, and the logprob of each."""
    output = _model(folder).generate(**inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True)
    tokens = output.sequences[0, -count:].tolist()
    return tokens, [float(row[0].log_softmax(0)[token]) for row, token in zip(output.logits, tokens, strict=True)]


@functools.lru_cache(maxsize=1)
def _model(folder):
    import torch
    from transformers import AutoModelForImageTextToText, GenerationConfig

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    model.generation_config = GenerationConfig(do_sample=False)  # without the checkpoint's end tokens
    return model
