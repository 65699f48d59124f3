"""What prefill and decode workers share. Each is two processes: `frontend` serves HTTP, and `core` runs the model."""
