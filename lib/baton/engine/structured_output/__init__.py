"""Structured output: llguidance grammars, their token masks, and jump-forward decoding."""
