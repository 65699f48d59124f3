"""Grammars are tried in a process of their own, as llguidance can overflow its stack on one and cannot be stopped."""
