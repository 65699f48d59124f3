"""The engine: jobs in, events out. `loop.py` is its step loop."""
