"""The back ends that compute a model's layers: plain torch, C++ for CPUs, and Triton and FlashInfer for GPUs."""
