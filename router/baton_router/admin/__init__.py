"""The state that the admin API sets for a pool: storing it, and applying it to every worker."""
