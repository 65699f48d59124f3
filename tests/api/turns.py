"""Models whose tokens are bytes and perhaps markers, so that a turn can be cut anywhere and tried against a grammar."""

import functools
import json

from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from baton.api.model import ServedModel
from baton.protocol.model_card import ModelCard
from tests.api.scripted import END, NAME
from tests.support.checkpoints import SPECIAL_TOKENS

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
MARKINGS = ["text", "added", "special"]
_NAMED_TOKENS = {"tokenizer_config.json": json.dumps({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})}
HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def named(name):
    return {"type": "function", "function": {"name": name}}


TOOLS = [tool("weather", CITY), tool("time")]


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama(name, arguments):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


@functools.cache
def byte_model(template, marking="text", parser="auto", markers=None):
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if marking != "text":
        tokenizer.add_tokens(
            [AddedToken(marker, special=marking == "special") for marker in (MARKERS if markers is None else markers)]
        )
    card = ModelCard(
        name=NAME,
        fingerprint="abc",
        context_tokens=1 << 17,
        vocab_size=tokenizer.get_vocab_size(),
        end_tokens=[END],
        files={"tokenizer.json": tokenizer.to_str()} | ({} if markers is None else _NAMED_TOKENS),
        chat_template=template,
        parser=parser,
    )
    return ServedModel(card)


def spelled(model, text):
    """In tokens of one byte, even where it is a marker."""
    return [token for letter in text for token in model.encode_text(letter)]


@functools.cache
def vocabulary(model):
    return LLTokenizer(model.card.files["tokenizer.json"], eos_token=END)


def allows(model, grammar, text):
    """Whether an engine's masks would let the model write just this."""
    matcher = LLMatcher(vocabulary(model), grammar, log_level=0)
    assert not matcher.is_error(), (matcher.get_error(), json.loads(grammar))
    tokens = [*model.encode_text(text), END]
    return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)
