"""The routes under /admin/. A worker serves them for itself, and a router for its whole pool."""
