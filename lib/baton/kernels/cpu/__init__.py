"""The native back end for CPUs: a C++ extension, and the Python that checks its arguments."""
