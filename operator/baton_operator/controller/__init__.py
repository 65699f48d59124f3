"""The reconcile loop and all its I/O: watches, the work queue, the API client and writes to owned objects."""
