"""The fallback: a decoder of the transformers library, with Baton's paged attention and linear kernels inside it."""

import os

# Otherwise transformers may download kernels from the hub and run them.
os.environ["USE_HUB_KERNELS"] = "NO"
