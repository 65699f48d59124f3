# Llama 3.1 8B on GPU nodes with RoCE, and no GPU to spare. This has not yet been run on such hardware.
# It needs what "RDMA" in docs/guide/deploy.md lists, and a Multus NetworkAttachmentDefinition named roce: a RoCE device
# works only for a pod that has an address on its network.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: llama
spec:
  image: registry.example.com/baton-cuda:0.1.0  # the Dockerfile's cuda target
  model:
    source: meta-llama/Llama-3.1-8B-Instruct
    secretName: huggingface
  prefill:
    replicas: 2
    resources: &gpu
      requests: {cpu: 4, memory: 32Gi}
      limits:
        memory: 32Gi
        nvidia.com/gpu: 1
        nvidia.com/roce: 1  # as your SR-IOV device plugin names it
    template: &pod
      metadata:
        annotations:
          k8s.v1.cni.cncf.io/networks: roce
      spec:
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: main
            env:
              - {name: UCX_IB_TRAFFIC_CLASS, value: "106"}  # that of your fabric's lossless queue
  decode:
    replicas: 2
    resources: *gpu
    template: *pod
  transfer:
    transport: rdma
  rollout:
    maxSurge: 0
