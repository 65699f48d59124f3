"""KV transfer from prefill to decode: the room protocol's sender and receiver, and the transports under them."""
