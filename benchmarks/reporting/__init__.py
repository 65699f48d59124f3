"""Saves results, and turns them into tables and plots."""
