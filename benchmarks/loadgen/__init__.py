"""Load generators: clients, workloads and traces."""
