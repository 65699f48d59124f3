{{- if (.Values.networkPolicy).enabled }}
{{- $namespaces := .Values.networkPolicy.namespaces | default (include "baton.watched" . | fromJsonArray) }}
{{- if not $namespaces }}
{{- fail "networkPolicy.enabled needs networkPolicy.namespaces or watchNamespaces: a policy belongs to one namespace" }}
{{- end }}
{{- $metrics := list }}
{{- with .Values.networkPolicy.metricsFrom }}
{{- $metrics = list (dict "from" . "ports" (list (dict "port" 8000))) }}
{{- end }}
{{- $name := printf "%s-%s" .Release.Namespace .Release.Name }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress: {{ toJson $metrics }}
{{- range $namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-workers
  namespace: {{ . | quote }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions:
      - {key: serving.baton.dev/role, operator: In, values: [prefill, decode, redis]}
  policyTypes: [Ingress]
  ingress:
    # Every port, since KV crosses on ports that are chosen at start.
    - from:
        - podSelector:
            matchExpressions:
              - {key: serving.baton.dev/pool, operator: Exists}
    {{- range $metrics }}
    - {{ toJson . }}
    {{- end }}
{{- if $.Values.networkPolicy.clientsFrom }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-routers
  namespace: {{ . | quote }}
  labels: {{- include "baton.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels: {serving.baton.dev/role: router}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "baton.selector" $ | nindent 14 }}
        {{- range concat $.Values.networkPolicy.clientsFrom ($.Values.networkPolicy.metricsFrom | default list) }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}
