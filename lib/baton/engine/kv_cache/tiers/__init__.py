"""Cache tiers below the prefix cache: host memory, disk and Redis. Only `pool_copy.py` and `factory.py` need torch."""
