# The image of the operator and of routers. Any of the Dockerfile's targets will do, and `base` is the smallest.
image:
  repository: localhost/baton
  tag: dev
  pullPolicy: IfNotPresent

# The image of workers whose pool sets no spec.image: the `cpu` or `cuda` target. A blank takes the value above.
workerImage:
  repository: ""
  tag: ""
  pullPolicy: ""

# The image of the Redis that a pool gets when it needs one and names none. It must have redis-server on its PATH.
redisImage: docker.io/library/redis:8.2-alpine

# The namespaces whose pools are served, and in which the operator has any rights: one here, or several below.
# With both blank, it is all of them.
watchNamespace: ""
watchNamespaces: []

# The autoscaler's stabilization window: how long fewer workers must have been enough before a role scales down.
scaleDownSeconds: 300

# The format of the operator's own log: text or json.
logFormat: text

# Turn this off for a second release in one cluster.
installCRD: true

# For the Prometheus Operator: scrape the operator, and every pool's routers and workers.
podMonitor:
  enabled: false
  labels: {}  # that your Prometheus selects PodMonitors by
  interval: 30s

# For the Prometheus Operator: a PrometheusRule, over what those PodMonitors scrape.
alerts:
  enabled: false
  labels: {}  # that your Prometheus selects PrometheusRules by
  ruleLabels: {}  # on every alert, for Alertmanager to route by
  firstTokenMs: 2000  # this and the next are the thresholds for a pool's p90 TTFT and p90 ITL
  interTokenMs: 200
  disabled: []  # names of alerts

# A Grafana dashboard, in a ConfigMap for Grafana's sidecar to find.
dashboard:
  enabled: false
  namespace: ""  # where the sidecar looks. Default: the release's.
  labels: {}  # that it looks for. Default: grafana_dashboard: "1"
  annotations: {}  # such as the one that names a folder

# A pool's workers and Redis always have a NetworkPolicy, which admits that pool's pods and metricsFrom.
networkPolicy:
  enabled: false  # also make policies for the operator and, with clientsFrom, for routers
  namespaces: []  # where the routers are. Default: the watched ones, which must then be named.
  metricsFrom: []  # NetworkPolicy peers that may reach port 8000 of every Baton pod, such as Prometheus
  clientsFrom: []  # peers that may reach routers. With none, routers get no policy.

# The rest apply to the operator's own pod. A pool's pods take theirs from the pool.
imagePullSecrets: []
nodeSelector: {}
tolerations: []
resources:
  requests:
    cpu: 20m
    memory: 192Mi
  limits:
    memory: 512Mi
