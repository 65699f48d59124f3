"""The router: it discovers workers, picks a prefill and a decode worker for each request, and streams the answer."""
