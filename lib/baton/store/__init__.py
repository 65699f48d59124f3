"""Bytes at rest: where a model comes from, and the chunks of KV on disk and in Redis."""
