"""The caches under the prefix cache: host memory, disk and Redis. Only `memory.py` and `opening.py` need torch."""
