"""LoRA. Adapters stay in host memory, and those of a step are copied to slots on the device."""
