{{- /* Workers and Redis get their policies from the operator, whatever these values say. */ -}}
{{- if (.Values.networkPolicy).enabled }}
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
{{- if .Values.networkPolicy.clientsFrom }}
{{- $namespaces := .Values.networkPolicy.namespaces | default (include "baton.watched" . | fromJsonArray) }}
{{- if not $namespaces }}
{{- fail "networkPolicy.clientsFrom needs networkPolicy.namespaces or watchNamespaces: a policy belongs to one namespace" }}
{{- end }}
{{- range $namespaces }}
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
