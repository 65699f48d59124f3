"""From what a client asks of an answer to a grammar that is safe to give a worker.

Grammars are tried in a process of their own, as llguidance can overflow its stack on one and cannot be stopped.
"""
