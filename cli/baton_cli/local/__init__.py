"""`baton up`, which runs a pool as supervised processes on this machine."""
