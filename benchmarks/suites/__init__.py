"""The suites of `python -m benchmarks.run`, one in each module."""
