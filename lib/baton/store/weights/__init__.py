"""Finds, downloads and fingerprints checkpoints, from a folder, the Hugging Face hub or Redis."""
