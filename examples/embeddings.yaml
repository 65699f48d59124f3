# An encoder needs only its name. It writes no answers, so the pool runs no prefill worker.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: minilm
spec:
  model:
    source: sentence-transformers/all-MiniLM-L6-v2
