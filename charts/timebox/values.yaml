image:
  # No image is published: build and push one (docs/install.md), and name it here.
  repository: localhost/timebox
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., which takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Part of the owner that is recorded in every database. Keep it the same across upgrades and
# reinstalls. Operators that share a CouchDB server need different names.
instance: timebox

# The namespaces to serve, with Roles only. Empty: all of them, with a ClusterRole.
namespaces: []

# One replica leads and the others stand by. With two or more, they prefer different nodes.
replicas: 1
podDisruptionBudget:
  # Takes effect with two or more replicas.
  enabled: true

crds:
  # Upgraded with the chart and kept on uninstall. Turn off for a second release in a cluster.
  install: true

rbac:
  # Lets Kubernetes' view, edit and admin roles cover the three kinds. Ignored with `namespaces`.
  aggregate: true

serviceAccount:
  # For example eks.amazonaws.com/role-arn.
  annotations: {}

identity:
  # Namespaces whose resources may use the pod's own AWS role or IBM trusted profile.
  namespaces: []
  # Mounts the token that IBM Cloud IAM exchanges for a trusted profile.
  ibmTrustedProfile: false

# Where metrics and probes are served, on port 8080. Use "[::]" on an IPv6-only cluster.
listenAddress: 0.0.0.0
# How often the servers are checked for changes that Kubernetes does not announce.
resync: 45s
# How long a server may stay silent during a request.
requestTimeout: 60s
log:
  # json or text.
  format: json
  # error, warn, info or debug.
  level: info
  # Logs each request to CouchDB as a curl command, without credentials.
  traceHttp: false

# More environment variables, such as HTTPS_PROXY and NO_PROXY.
env: []

resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 1Gi

# Where the ids of a large database are sorted. Any volume source will do; when you name
# another, also set `emptyDir: null`.
scratch:
  emptyDir:
    sizeLimit: 10Gi

# The image names a numeric user, so OpenShift is free to assign its own.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

monitoring:
  # These two need the Prometheus Operator. `labels` must match your Prometheus's selectors.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # Where your team reads docs/runbook.md. Each alert links to its own entry.
    runbookUrl: docs/runbook.md
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"
