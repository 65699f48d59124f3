# Qwen3 30B-A3B on GPUs of 80 GB. Each of a worker's two ranks has 64 of its 128 experts.
# This has not yet been run on GPUs. gpu-rdma.yaml shows the cache claim and the tolerations that it may also need.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: qwen3-moe
spec:
  image: registry.example.com/baton-cuda:0.1.0  # the Dockerfile's cuda target
  model:
    source: Qwen/Qwen3-30B-A3B
  prefill:
    replicas: 1
    engine: {tensorParallel: 2}
    resources:
      requests: {cpu: 8, memory: 64Gi}
      limits: {memory: 64Gi, nvidia.com/gpu: 2, rdma/rdma_shared_device_a: 1}
  decode:
    replicas: 1
    engine: {tensorParallel: 2}
    resources:
      requests: {cpu: 8, memory: 64Gi}
      limits: {memory: 64Gi, nvidia.com/gpu: 2, rdma/rdma_shared_device_a: 1}
  transfer:
    transport: rdma
