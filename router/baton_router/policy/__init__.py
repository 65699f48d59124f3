"""Routing policy: which workers serve a request, and which of them prefills it. It has no I/O and no clock."""
