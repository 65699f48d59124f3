"""The layers that models are built from. Each declares its weights and their sharding, and runs on any back end."""
