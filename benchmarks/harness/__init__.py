"""Starts and measures what the benchmarks run against: servers, Redis, an API server and random models."""
