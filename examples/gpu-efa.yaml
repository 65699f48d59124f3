# Llama 3.1 8B on AWS GPU nodes with EFA. This has not yet been run on such hardware.
# It needs what "RDMA" in docs/guide/deploy.md lists, and an image that adds AWS's libfabric to the cuda target.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama
spec:
  image: registry.example.com/baton-cuda-efa:0.1.0
  model:
    source: meta-llama/Llama-3.1-8B-Instruct
    secretName: huggingface
  prefill:
    resources: &gpu
      requests: {cpu: 4, memory: 32Gi}
      limits:
        memory: 32Gi
        nvidia.com/gpu: 1
        vpc.amazonaws.com/efa: 4
    template: &pod
      spec:
        nodeSelector:
          topology.kubernetes.io/zone: us-east-1a  # EFA does not cross zones
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  decode:
    resources: *gpu
    template: *pod
  transfer:
    transport: rdma
    backend: libfabric
