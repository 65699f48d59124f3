"""A pool under steady load and random faults, held to the answers of one undisturbed server."""
