# A vision-language model. Images come as data URLs, or from the hosts that are listed.
apiVersion: serving.baton.dev/v1alpha1
kind: InferencePool
metadata:
  name: smolvlm
spec:
  model:
    source: HuggingFaceTB/SmolVLM-256M-Instruct
  router:
    mediaHosts: [images.example.com]
