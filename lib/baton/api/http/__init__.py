"""The HTTP server and its middleware, which do not depend on any one API's format."""
