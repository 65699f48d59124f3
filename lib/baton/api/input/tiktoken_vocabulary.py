"""Builds a tokenizer from a tiktoken vocabulary: Kimi's tiktoken.model, or Mistral's tekken.json.

Such a vocabulary lists byte strings by rank, and no merges. tiktoken joins the two neighbours whose join has the lowest
rank, so the merges are all the ways to split a token into two tokens, in the order of the ranks.
"""

import base64
from collections.abc import Sequence

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from baton.api.input.model_files import Files, read_json, read_text
from baton.api.output.detokenizer import BYTE_OF

TIKTOKEN, TEKKEN = "tiktoken.model", "tekken.json"

_CHARACTER_OF = {byte: char for char, byte in BYTE_OF.items()}
_KIMI_CLASS = "TikTokenTokenizer"
_KIMI_RESERVED_TOKENS = 256
_MAX_SPECIAL_TOKENS = 1 << 16
_UPPER, _LOWER = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
# Kimi's checkpoints have this pattern only in their Python code, which Baton never runs.
KIMI_WORDS = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The special tokens of a tekken.json that lists none.
_TEKKEN_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def read_tiktoken(files: Files) -> Tokenizer:
    """The special tokens follow the ranks. tokenizer_config.json names some of them, and the others are reserved."""
    settings = read_json(files, "tokenizer_config.json")
    if settings.get("tokenizer_class") != _KIMI_CLASS:
        raise ValueError(
            f"it does not say how to split text, and its class is not Kimi's {_KIMI_CLASS}. Add a tokenizer.json"
        )
    rows = [line.split() for line in read_text(files, TIKTOKEN).splitlines() if line.strip()]
    tokenizer = byte_level_bpe(_by_rank([(int(rank), token) for token, rank in rows]), KIMI_WORDS)
    named = {int(index): saved for index, saved in settings.get("added_tokens_decoder", {}).items()}
    ids = range(len(rows), len(rows) + _KIMI_RESERVED_TOKENS)
    if strays := named.keys() - set(ids):
        raise ValueError(f"it has {len(rows)} tokens, and tokenizer_config.json adds one with the id {min(strays)}")
    added = (named.get(index, {"content": f"<|reserved_token_{index}|>"}) for index in ids)
    tokenizer.add_tokens([AddedToken(it["content"], special=it.get("special", True), normalized=False) for it in added])
    return tokenizer


def read_tekken(files: Files) -> Tokenizer:
    """The special tokens come before the ranks. The file may have more ranks than the model uses."""
    saved = read_json(files, TEKKEN)
    config = saved["config"]
    size, count = config["default_vocab_size"], config["default_num_special_tokens"]
    listed = {each["rank"]: each["token_str"] for each in saved.get("special_tokens") or ()}
    named = listed or dict(enumerate(_TEKKEN_SPECIAL.split()))
    if not max(named) < count <= min(size, _MAX_SPECIAL_TOKENS):
        raise ValueError(f"default_num_special_tokens cannot be {count}")
    special = [named.get(index, f"<SPECIAL_{index}>") for index in range(count)]
    ranked = _by_rank([(each["rank"], each["token_bytes"]) for each in saved["vocab"]])
    tokenizer = byte_level_bpe(ranked[: size - count], config["pattern"], special)
    tokenizer.add_special_tokens(special)
    start = [("<s>", special.index("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single=["<s>", "$A"], special_tokens=start)
    return tokenizer


def byte_level_bpe(ranked: Sequence[bytes], pattern: str, first: Sequence[str] = ()) -> Tokenizer:
    """`first` are the tokens that come before the ranks, and `pattern` matches the words that tokens stay within."""
    if len({token for token in ranked if len(token) == 1}) < len(_CHARACTER_OF):
        raise ValueError("some bytes have no token")
    ranks = {token.decode("latin-1").translate(_CHARACTER_OF): rank for rank, token in enumerate(ranked, len(first))}
    splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    vocabulary = {token: index for index, token in enumerate(first)} | ranks
    if len(vocabulary) < len(first) + len(ranked):
        raise ValueError("it lists a token twice")
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _by_rank(rows: list[tuple[int, str]]) -> list[bytes]:
    """Decode (rank, base64) pairs."""
    rows.sort()
    if any(rank != expected for expected, (rank, _) in enumerate(rows)):
        raise ValueError("its ranks do not count up from 0")
    return [base64.b64decode(token, validate=True) for _, token in rows]
