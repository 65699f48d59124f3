"""What Baton's services share. Every Python module is private: see CONTRIBUTING.md for the public surface."""
