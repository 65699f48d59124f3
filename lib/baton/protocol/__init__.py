"""The shared words: pool spec, jobs and events, KV layout, page hashes, errors and settings."""
