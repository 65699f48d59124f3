# Qwen3 32B with FP8 weights and FP8 KV, on GPUs of 80 GB that compute in FP8.
# This has not yet been run on GPUs. gpu-rdma.yaml shows the cache claim and the tolerations that it may also need.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: qwen3-32b
spec:
  image: registry.example.com/baton-cuda:0.1.0  # the Dockerfile's cuda target
  model:
    source: Qwen/Qwen3-32B-FP8
  kvCache:
    dtype: fp8
  prefill:
    replicas: 2
    engine: {tensorParallel: 1}
    resources:
      requests: {cpu: 4, memory: 32Gi}
      limits: {memory: 32Gi, nvidia.com/gpu: 1, rdma/rdma_shared_device_a: 1}
  decode:
    replicas: 1
    engine: {tensorParallel: 2}
    resources:
      requests: {cpu: 8, memory: 64Gi}
      limits: {memory: 64Gi, nvidia.com/gpu: 2, rdma/rdma_shared_device_a: 1}
  transfer:
    transport: rdma
