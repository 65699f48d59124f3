"""Measures Baton, or any OpenAI-compatible server. `python -m benchmarks.run --help` says how."""
