"""The reference for token ids."""


def reference_tokenizer(folder):
    """transformers, on tokenizer.json as it is. AutoTokenizer's classes would replace how that file splits text."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    return (PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer).from_pretrained(folder)
