"""The model: its config, its weights and its arithmetic, written against the kernels' interface."""
