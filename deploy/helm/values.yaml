# Required: what you have built from deploy/Dockerfile.
image: ""
# A Secret of this name has to be in the sandboxes' namespace too.
imagePullSecret: ""
replicas: 2
# A worker takes as much work as fits in its memory limit.
resources:
  requests: {cpu: 500m, memory: 256Mi}
  limits: {memory: 1Gi}

temporal:
  # Required, as HOST:PORT.
  address: ""
  namespace: default
  # Its web UI, for the console to link to.
  ui: ""
# Required, as s3://BUCKET/PREFIX.
blobUrl: ""
# A Secret of yours, all of which becomes the workers' environment: ABIDE_DATABASE_URL and ABIDE_SECRET_KEY, and as needed
# AWS_*, TEMPORAL_API_KEY and the providers' keys.
secretName: abide
# More of it, such as OTEL_EXPORTER_OTLP_ENDPOINT.
env: {}
# More lines for the top of config.toml, such as `callable_orgs = ["acme"]`, or `egress.allow = ["tools.acme.svc:8080"]`
# for an inner service that tenants may reach.
config: ""
# The text of models.toml.
models: ""
# Such as for the certificate of the database's authority.
extraVolumes: []
extraVolumeMounts: []
drainSeconds: 30
serviceAccountAnnotations: {}

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the name RELEASE.NAMESPACE.svc and those that clients use. Required, unless
  # a mesh or a proxy encrypts all that reaches the workers.
  secretName: ""
  behindProxy: false

# The Service has the API over HTTP on port 7468, with the TLS settings above. These are the keys of `[http]` in config.toml,
# such as `url: https://api.example.com` and `cors_origins: [https://shop.example.com]`. End users' own logins need `url`.
http: {}

# Such as https://abide.example.com. With it, the Service has the console on port 7466, for a proxy of yours that provides TLS.
consoleUrl: ""

# With it, the Service takes the webhooks of channels and triggers on port 7467, for a proxy of yours that provides TLS.
webhooks: false

sandbox:
  enabled: true
  # By default the workers' image.
  image: ""
  # The chart creates it. By default RELEASE-sandboxes.
  namespace: ""
  storageClass: ""
  # Such as gvisor.
  runtimeClass: ""
  # What sandboxes may not reach, beside one another. DNS and the workers' API stay open.
  closedNetworks: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16, 100.64.0.0/10]

# A sandbox refuses to serve while it can reach the inner network. So the cluster has to enforce these policies, or your own.
networkPolicy: true
