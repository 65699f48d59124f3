# Llama 3.1 8B on AWS GPU nodes with EFA. This has not yet been run on such hardware.
# It needs what "RDMA" in docs/guide/deploy.md lists, the image from gpu-efa.Dockerfile, and a security group that allows
# all traffic to and from itself. It is sized for an eighth of a p5.48xlarge.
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
        hugepages-2Mi: 1Gi  # libfabric takes its buffers from these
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
    backend: libfabric  # the UCX in NIXL's wheel cannot drive EFA
