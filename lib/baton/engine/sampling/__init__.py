"""From logits to tokens and logprobs, and the draft tokens of speculative decoding."""
