"""The model runner, and its input batch, KV pool, graphs and multimodal encoder."""
