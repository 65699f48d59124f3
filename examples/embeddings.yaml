# An embedding model needs only its source. It generates no tokens, so the pool runs no prefill worker.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: minilm
spec:
  model:
    source: sentence-transformers/all-MiniLM-L6-v2
