"""Runs a step on one rank: the model runner, its KV pool, its persistent batch and its graphs."""
