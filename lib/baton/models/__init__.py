"""The architectures. `registry.py` finds the one that a config.json names."""
