"""Measurements of the KV transports alone, for the transfer suite and gpu-check."""
