"""Finds workers, picks a pair for each request and relays its answer."""
