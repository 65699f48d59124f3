"""Output processing: detokenizing, stop strings, logprobs, and the reasoning and tool-call parsers."""
