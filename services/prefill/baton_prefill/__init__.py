"""The prefill worker: hosts rooms and sends layers."""
