"""Decides what each step computes. Nothing here holds a tensor."""
