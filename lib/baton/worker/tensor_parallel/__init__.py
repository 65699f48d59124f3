"""Tensor parallelism. A worker's engine is rank 0, the leader. It starts the other ranks, its followers.

Each follower has a socket for steps, and a control socket over which the leader passes it RPC channels, one for each
calling thread. When any of these processes ends, they all do.
"""
