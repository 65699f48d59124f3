"""`make gpu-check`: the core of the GPU tests, and the speed targets on random weights, in one report."""
