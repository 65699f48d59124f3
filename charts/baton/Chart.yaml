apiVersion: v2
name: baton
description: Disaggregated LLM serving. Installs the InferencePool CRD and its operator.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
