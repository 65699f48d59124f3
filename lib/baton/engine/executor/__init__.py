"""Pixels in, embeddings out. Only KV leaves the worker that does this."""
