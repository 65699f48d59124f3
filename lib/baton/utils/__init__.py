"""Small helpers that know nothing about serving: errors, clocks, fair queues, sockets and parsing."""
