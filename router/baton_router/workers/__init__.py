"""Discovering workers, the connections to them, and the registry of what they can serve."""
