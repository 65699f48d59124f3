"""The shared queue in Redis. Each router takes jobs for any router's clients, and reads its own clients' answers.

A token reaches a client only through its answer's Redis stream, so that stream is the source of truth.
"""
