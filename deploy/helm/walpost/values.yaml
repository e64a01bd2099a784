image:
  repository: walpost # where you pushed the image of deploy/container/Dockerfile
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Each ...Secret names a key of a Secret that exists: {name: shop-db, key: password}.
postgres:
  connection: "" # a URI or key=value, with no password
  passwordSecret: {} # read at each reconnect, so it may be rotated
  connectionSecret: {} # instead of both: a whole URI, read at start

kafka:
  brokers: ""
  properties: {} # librdkafka's, such as security.protocol: SASL_SSL
  passwordSecret: {} # the SASL password
  configSecret: {} # a properties file, for other secret properties

# More Secrets, such as certificates. Each appears under /etc/walpost/secrets/NAME/.
secretMounts: []

# Flags, without their dashes. A boolean flag takes true or false; a list repeats a flag.
flags:
  log-format: json

# One Deployment for each. An entry may also have its own flags, standby and resources.
slots:
  - name: walpost

# A second pod for each slot, which takes over when the first releases the slot.
standby: false

# The pod gets 10 seconds more than this to stop.
drainTimeoutSeconds: 25

port: 9782

# Raise the memory limit when you raise max-buffer.
resources:
  requests: {cpu: 100m, memory: 64Mi}
  limits: {memory: 256Mi}

serviceAccount:
  name: "" # of one that exists; otherwise the chart makes its own
  annotations: {}

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule: # the alerts cover every walpost, so one release is enough
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard loader.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true

env: []
volumes: []
volumeMounts: []
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
