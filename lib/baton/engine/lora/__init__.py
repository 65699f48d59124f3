"""LoRA. Many adapters lie in host memory, and a few slots on the device let those of a step share it."""
