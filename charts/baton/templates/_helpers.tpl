{{- define "baton.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{- define "baton.selector" -}}
app.kubernetes.io/name: baton-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "baton.labels" -}}
{{ include "baton.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- /* Given the root and a map of the user's labels, which win. */ -}}
{{- define "baton.labelsWith" -}}
{{ include "baton.labels" (first .) | fromYaml | merge (deepCopy (last . | default dict)) | toYaml }}
{{- end }}

{{- /* A JSON list, which is empty for all namespaces. Under --reuse-values, a newer value may be missing. */ -}}
{{- define "baton.watched" -}}
{{ append (.Values.watchNamespaces | default list) .Values.watchNamespace | compact | uniq | toJson }}
{{- end }}

{{- /* A JSON list of the peers that may reach workers' HTTP port. A PodMonitor's Prometheus may be in any namespace. */ -}}
{{- define "baton.scrapers" -}}
{{- $peers := (.Values.networkPolicy).metricsFrom | default list -}}
{{- if and (not $peers) (.Values.podMonitor).enabled (not (.Values.networkPolicy).enabled) -}}
{{- $peers = list (dict "namespaceSelector" dict) -}}
{{- end -}}
{{ toJson $peers }}
{{- end }}
