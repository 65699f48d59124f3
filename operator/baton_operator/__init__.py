"""Reconciles InferencePools."""
