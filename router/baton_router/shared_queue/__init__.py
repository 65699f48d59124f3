"""The shared queue. Every router both follows its own clients' answers and takes on work for anyone's.

A token reaches a client only by way of its answer's stream in Redis, so that stream is the one truth about an answer.
"""
