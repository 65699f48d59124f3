"""Fault-injection trials: one seed picks a pool, its requests and its faults, and replays a failure."""
