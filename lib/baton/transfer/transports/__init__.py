"""The ways in which KV bytes travel between workers: NIXL, TCP, or the better of the two for each peer."""
