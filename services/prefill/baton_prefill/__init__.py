"""The prefill worker: it runs the bootstrap server, and sends KV layer by layer."""
