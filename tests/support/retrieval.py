"""Tiny encoders, saved as sentence-transformers saves them."""

import json
import random
from pathlib import Path

from tests.support.checkpoints import byte_tokenizer

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_WORDS = "the sky is blue because air scatters short waves more Zürich naïve 東京 3.14 don't HELLO, world! 🙂"


def texts(*lengths):
    return [" ".join(random.Random(length).choices(_WORDS.split(), k=length)) for length in lengths]


def tiny_encoder(folder, family, scores=False, seed=0, **config):
    import torch
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

    shape = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"max_position_embeddings": 202, "num_labels": 1, "pad_token_id": 1}
    shape["hidden_dim" if family == "distilbert" else "intermediate_size"] = 48
    kind = AutoModelForSequenceClassification if scores else AutoModel
    model, generator = (
        kind.from_config(AutoConfig.for_model(family, **shape | config)),
        torch.Generator().manual_seed(seed),
    )
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = 0.3 * noise + ("norm" in name.lower() and name.endswith("weight"))
    model.save_pretrained(folder)
    tokenizer, mark, second = byte_tokenizer(), "<|im_end|>", int(family == "bert")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{mark} $A {mark}", f"{mark} $A {mark} $B:{second} {mark}:{second}", [(mark, 2)]
    )
    tokenizer.chat_template, tokenizer.pad_token, tokenizer.model_max_length = None, "<|im_start|>", 200
    tokenizer.save_pretrained(folder)
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_input_names": inputs}))
    return Path(folder)


def with_modules(source, folder, modes, normalised=True, max_tokens=None, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    first = Transformer(str(source), max_seq_length=max_tokens)
    modules = [first, Pooling(first.get_embedding_dimension(), modes), *[Normalize()] * normalised]
    SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return folder


def reference_vectors(folder, inputs):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"}).encode(inputs)


def reference_scores(folder, query, documents):
    from sentence_transformers import CrossEncoder

    return CrossEncoder(str(folder)).predict([(query, each) for each in documents])
