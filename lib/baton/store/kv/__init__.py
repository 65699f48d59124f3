"""Storage backends for the KV cache tiers, and the format of a stored chunk."""
