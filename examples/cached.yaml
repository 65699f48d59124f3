# Every cache tier, and a queue that outlives a router. Baton starts the Redis that these need.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smollm
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  kvCache:
    hostSize: 256Mi
    diskSize: 2Gi
    shared: true
  prefill:
    engine: {kvCacheTokens: 8192}
  decode:
    engine: {kvCacheTokens: 8192}
  router:
    replicas: 2
  routing:
    sharedQueue: true
