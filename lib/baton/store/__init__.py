"""Stored data: model weights, and KV chunks on disk and in Redis."""
