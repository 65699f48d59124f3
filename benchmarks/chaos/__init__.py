"""Runs a pool under steady load and random faults, and compares its output with one undisturbed reference server."""
