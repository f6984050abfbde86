# A cluster on one machine, to try things on. Its Temporal is the dev server, and its API is on loopback only.
#
#   export ABIDE_SECRET_KEY=$(openssl rand -base64 32)   # keep it
#   docker compose -f deploy/compose.yaml up --detach --build
#   export ABIDE_ADDRESS=127.0.0.1:7464,127.0.0.1:7465
#   export ABIDE_TOKEN=$(docker compose -f deploy/compose.yaml exec -T worker-1 abide token create me --permissions admin)
#   abide console
#   curl -H "Authorization: Bearer $ABIDE_TOKEN" http://127.0.0.1:7468/v1/runs
name: abide

x-worker: &worker
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  stop_grace_period: 45s
  configs: [{source: worker, target: /etc/abide/config.toml}]
  environment:
    ABIDE_CONFIG: /etc/abide/config.toml
    ABIDE_DATABASE_URL: postgres://abide:abide@postgres/abide
    ABIDE_BLOB_URL: s3://abide
    ABIDE_SECRET_KEY: ${ABIDE_SECRET_KEY:?make one with openssl rand -base64 32}
    AWS_ENDPOINT: http://s3:8333
    AWS_ALLOW_HTTP: "true"
    AWS_ACCESS_KEY_ID: abide
    AWS_SECRET_ACCESS_KEY: abide-secret
    TEMPORAL_ADDRESS: temporal:7233
    ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:-}
    OPENAI_API_KEY: ${OPENAI_API_KEY:-}
  depends_on:
    temporal: {condition: service_started}
    postgres: {condition: service_healthy}
    s3: {condition: service_healthy}

services:
  worker-1:
    <<: *worker
    ports: ["127.0.0.1:7464:7464", "127.0.0.1:7466:7466", "127.0.0.1:7468:7468", "127.0.0.1:9464:9464"]
  worker-2:
    <<: *worker
    ports: ["127.0.0.1:7465:7464", "127.0.0.1:7469:7468", "127.0.0.1:9465:9464"]

  temporal:
    image: temporalio/temporal:1.7.0
    command: >-
      server start-dev --ip 0.0.0.0 --db-filename /home/temporal/temporal.db
      --dynamic-config-value system.enableActivityEagerExecution=true
      --dynamic-config-value matching.enableFairness=true --dynamic-config-value matching.enableMigration=true
      --search-attribute AbideAgent=Keyword --search-attribute AbideOrg=Keyword --search-attribute AbideState=Keyword
    ports: ["127.0.0.1:8233:8233"]
    volumes: ["temporal:/home/temporal"]

  postgres:
    image: postgres:17
    environment: {POSTGRES_USER: abide, POSTGRES_PASSWORD: abide}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, abide], interval: 2s, retries: 30}

  s3:
    image: chrislusf/seaweedfs:4.18
    command: server -s3 -s3.config=/etc/s3.json -master.telemetry=false -master.volumeSizeLimitMB=1024
    configs: [{source: s3, target: /etc/s3.json}]
    volumes: ["s3:/data"]
    healthcheck:
      # It also makes the bucket.
      test: [CMD-SHELL, "echo 's3.bucket.create -name abide' | weed shell; echo s3.bucket.list | weed shell | grep -q abide"]
      interval: 10s
      retries: 30

configs:
  worker:
    content: |
      mode = "cloud"
      metrics_listen = "0.0.0.0:9464"
      temporal_ui = "http://127.0.0.1:8233"
      [console]
      listen = "0.0.0.0:7466"
      url = "http://127.0.0.1:7466"
      [http]
      listen = "0.0.0.0:7468"
      url = "http://127.0.0.1:7468"
      [api]
      listen = "0.0.0.0:7464"
      behind_tls_proxy = true  # there is none, and the port is published on loopback only
  s3:
    content: |
      {"identities": [{"name": "abide", "credentials": [{"accessKey": "abide", "secretKey": "abide-secret"}], "actions": ["Admin", "Read", "Write", "List"]}]}

volumes:
  temporal:
  postgres:
  s3:
