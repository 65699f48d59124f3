"""A worker's HTTP process: its API, its links to routers, its status and its health."""
