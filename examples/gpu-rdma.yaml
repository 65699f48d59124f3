# Llama 3.1 8B on GPU nodes with InfiniBand. This has not yet been run on such hardware.
# It needs what "RDMA" in docs/guide/deploy.md lists, and a token for the gated model:
#   kubectl create secret generic huggingface --from-literal HF_TOKEN=...
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 50Gi
---
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama
spec:
  image: registry.example.com/baton-cuda:0.1.0  # the Dockerfile's cuda target
  model:
    source: meta-llama/Llama-3.1-8B-Instruct
    maxContextTokens: 32768
    secretName: huggingface
    cacheClaimName: llama-cache
  prefill:
    replicas: 2
    maxReplicas: 4
    resources: &gpu
      requests: {cpu: 4, memory: 32Gi}
      limits:
        memory: 32Gi
        nvidia.com/gpu: 1
        rdma/rdma_shared_device_a: 1  # as your RDMA device plugin names it
    template: &pod
      spec:
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  decode:
    replicas: 2
    maxReplicas: 4
    resources: *gpu
    template: *pod
  router:
    replicas: 2
  routing:
    disaggregate: always
  targets: {firstTokenMs: 1000, interTokenMs: 30}
  transfer:
    transport: rdma
