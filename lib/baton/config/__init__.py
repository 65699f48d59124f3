"""The InferencePool manifest, the settings of each server, API keys, and a model's config.json."""
