"""Plans the next step of a rolling update of workers, and of routers in an upgrade. Nothing here does I/O."""
