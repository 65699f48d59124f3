"""The room protocol and the transports, on addresses and lengths."""
