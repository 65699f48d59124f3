# A pool that scales to zero when idle, behind a Gateway named public. The route has not been run on a real Gateway.
#   kubectl create secret generic smollm-keys --from-literal team="$(openssl rand -hex 24)"
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smollm
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  prefill: {replicas: 0, maxReplicas: 2}
  decode: {replicas: 0, maxReplicas: 4}
  router: {replicas: 2, apiKeySecretName: smollm-keys}
  routing:
    queueTimeoutSeconds: 300  # long enough to find a node and pull the image
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: smollm
spec:
  parentRefs:
    - name: public
  hostnames: [smollm.example.com]
  rules:
    # /metrics takes no key, so it stays inside.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: smollm-router, port: 8000}
      timeouts:
        request: 0s  # none: some gateways would cut a stream after 15 s
