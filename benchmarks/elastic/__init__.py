"""The goodput of 16 simulated H100 workers with elastic roles, against the best fixed split and colocated pool."""
