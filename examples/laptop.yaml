# One prefill and one decode process on this computer:
#   baton up -f examples/laptop.yaml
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
      kvCacheTokens: 16384
  decode:
    replicas: 1
    engine:
      kvCacheTokens: 16384
  routing:
    disaggregate: always
