"""Renders the Kubernetes objects that a pool should own. Nothing here does I/O."""
