"""What both roles share: the engine process and its HTTP front."""
