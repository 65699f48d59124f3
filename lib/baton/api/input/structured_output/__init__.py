"""Structured output: turns a schema, regex or tool choice into an llguidance grammar that is safe for a worker.

Grammars are validated in a subprocess, because llguidance can overflow its stack on one and cannot be interrupted.
"""
