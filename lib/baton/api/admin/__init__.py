"""The routes under /admin/, which a worker serves for itself and a router for its whole pool."""
