"""What Baton's processes exchange: jobs, events, wire messages, admin requests, block hashes and cache specs."""
