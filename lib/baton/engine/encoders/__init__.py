"""Loading and scheduling for encoder models, which take a text whole and keep no KV."""
