# A pool for a small cluster with no GPU. `make kind` applies it; elsewhere, install the chart and run:
#   kubectl apply -f examples/kind.yaml
#   kubectl wait bpool/smollm --for condition=Ready --timeout 10m
#   kubectl port-forward service/smollm-router 8000
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smollm
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  prefill:
    replicas: 1
    engine:
      kvCacheTokens: 8192
    resources:
      requests: {cpu: 100m, memory: 1Gi}
      limits: {cpu: 1, memory: 2Gi}
  decode:
    replicas: 1
    engine:
      kvCacheTokens: 8192
    resources:
      requests: {cpu: 100m, memory: 1Gi}
      limits: {cpu: 1, memory: 2Gi}
  routing:
    disaggregate: always
  transfer:
    # Without RDMA, the default is Baton's TCP transport. UCX's TCP has no authentication, so only the NetworkPolicy guards it.
    transport: nixl
