"""The life of a request in the router: admission, time-outs, attempts and retries. It has no I/O and no clock."""
