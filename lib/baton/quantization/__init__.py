"""Weight formats. One class for each owns how a matrix is found, loaded, sharded and applied."""
