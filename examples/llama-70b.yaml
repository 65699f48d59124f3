# Llama 3.3 70B on GPUs of 80 GB, with an adapter. Its weights take 141 GB, so decode has twice the GPUs, for its KV.
# This has not yet been run on GPUs. gpu-rdma.yaml shows the cache claim and the tolerations that it may also need.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama-70b
spec:
  image: registry.example.com/baton-cuda:0.1.0  # the Dockerfile's cuda target
  model:
    source: meta-llama/Llama-3.3-70B-Instruct
    maxContextTokens: 32768
    secretName: huggingface  # with the key HF_TOKEN
    adapters:
      - {name: support, source: your-team/llama-70b-support-lora}
  prefill:
    replicas: 2
    engine: {tensorParallel: 4}
    resources:
      requests: {cpu: 16, memory: 128Gi}
      limits: {memory: 128Gi, nvidia.com/gpu: 4, rdma/rdma_shared_device_a: 1}
  decode:
    replicas: 1
    engine: {tensorParallel: 8}
    resources:
      requests: {cpu: 32, memory: 256Gi}
      limits: {memory: 256Gi, nvidia.com/gpu: 8, rdma/rdma_shared_device_a: 1}
  transfer:
    transport: rdma
