{{- $image := printf "%s:%s" .Values.image.repository .Values.image.tag -}}
{{- $worker := merge (deepCopy .Values.workerImage) .Values.image -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "baton.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "baton.labels" . | nindent 4 }}
spec:
  replicas: 1
  # Operators of two releases would undo each other's work. Pools serve while there is none.
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "baton.name" . }}
      enableServiceLinks: false
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: main
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          args: [operator]
          env:
            - name: BATON_HOST
              value: "*"
            - name: BATON_NAMESPACE
              value: {{ include "baton.watched" . | fromJsonArray | join "," | quote }}
            - name: BATON_SCALE_DOWN_SECONDS
              value: {{ .Values.scaleDownSeconds | default 300 | quote }}
            - name: BATON_LOG_FORMAT
              value: {{ .Values.logFormat | default "text" | quote }}
            - name: BATON_IMAGE
              value: {{ $image | quote }}
            - name: BATON_IMAGE_PULL_POLICY
              value: {{ .Values.image.pullPolicy | quote }}
            - name: BATON_WORKER_IMAGE
              value: {{ printf "%s:%s" $worker.repository $worker.tag | quote }}
            - name: BATON_WORKER_IMAGE_PULL_POLICY
              value: {{ $worker.pullPolicy | quote }}
            - name: BATON_REDIS_IMAGE
              value: {{ .Values.redisImage | default "" | quote }}
            - name: BATON_METRICS_FROM
              value: {{ include "baton.scrapers" . | quote }}
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
