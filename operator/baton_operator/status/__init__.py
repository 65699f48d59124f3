"""Computes the status, conditions and events of a pool. Nothing here does I/O."""
