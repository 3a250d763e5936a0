# docs/installing.md says how to make the image and the secrets.

image:
  # Required.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# 1, or at least 3. Run `mq cli cluster remove` on the last nodes before you lower it.
replicas: 1

# Required: a secret whose `key` is the first administrator's API key.
adminKeySecret: ""

tls:
  # A secret with `tls.crt` and `tls.key`, for all clients' ports.
  secret: ""
  # Without that secret, this accepts that keys cross the network unencrypted.
  allowPlain: false

cluster:
  # Required for more than one node: a secret with `tls.crt`, `tls.key` and `ca.crt`.
  # The certificate must be valid for *.RELEASE-nodes.NAMESPACE.svc.DOMAIN, as a server and as a client.
  tlsSecret: ""
  domain: cluster.local
  # Spreads the pods over zones, and gives each its zone as its rack. With more than 3 nodes it needs Kubernetes 1.35.
  zones: true

kafka:
  enabled: false
  # Where clients are told to find each node, as in "$(POD_NAME).mq.example.com:9092". By default the pod's own name in DNS.
  advertise: ""

amqp:
  enabled: false

# The service through which clients find any node that is ready.
service:
  type: ClusterIP
  annotations: {}

# A service for each pod, which Kafka's clients need from outside Kubernetes.
podServices:
  enabled: false
  type: LoadBalancer
  # "$(POD_NAME)" in these stands for the pod's name.
  annotations: {}

storage:
  size: 50Gi
  className: ""

# Any other settings of `mq serve`, with the keys of its TOML file, as in `memory_budget: 512MiB`.
settings: {}

# For variables such as the archive's AWS_ACCESS_KEY_ID.
envFrom: []

resources:
  requests:
    cpu: "1"
    memory: 1Gi

nodeSelector: {}
tolerations: []

# These need the Prometheus Operator.
monitoring:
  # Adds a PodMonitor and the alert rules.
  enabled: false
  # A secret whose `key` is an API key with the grant observe:*/*.
  keySecret: ""
  # The PodMonitor's `tlsConfig`. It calls each pod by its address, so give a `serverName`.
  tlsConfig: {}
  # The labels by which your Prometheus selects both.
  labels: {}
