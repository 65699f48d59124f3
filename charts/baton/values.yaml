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

# The one namespace whose pools are served, and in which the operator has any rights. Blank: all of them.
watchNamespace: ""

# Turn this off for a second release in one cluster.
installCRD: true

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
