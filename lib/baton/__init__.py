"""What Baton's services share. Every Python module is private: see docs/api.md for the public surface."""
