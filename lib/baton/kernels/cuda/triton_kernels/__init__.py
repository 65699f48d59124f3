"""Triton kernels, for all of a GPU step but long prefill attention (FlashInfer) and large GEMMs (torch).

A model's sizes are compile-time constants, and a step's sizes never are, so the checks at start-up compile what
the steps use. An offset that grows with the number of tokens, pages or experts is int64. No kernel uses atomics, so
a result is the same in every run.
"""
