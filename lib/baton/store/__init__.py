"""Bytes at rest: where a model comes from."""
