"""Simulated workers: the real engine and room protocol, over a fake model, memory and network."""
