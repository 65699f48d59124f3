"""Tool calls and reasoning: how a model is held to them, and how they are told from the rest of its answer."""
