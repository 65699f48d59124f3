"""Tensor parallelism. A worker's engine is its first rank, and decides everything. It starts the others, which obey.

Each has a socket for steps, and a door through which it is handed lines: a socket for one thread's calls. When any of
these processes ends, they all do.
"""
