# Checks a site every five minutes, and tells a webhook when it is down. It needs no model.
#
#   abide run examples/watch-site.yaml     # applies it, which also starts its schedule
#   abide schedule
#   abide delete workflow watch-site
document: { dsl: 1.0.0, namespace: examples, name: watch-site, version: 1.0.0 }
env:
  SITE: { default: "http://localhost:8080/health" }
  ALERT_URL: { default: "http://localhost:8081/alerts" }
schedule: { every: { minutes: 5 } }
do:
  - check:
      try:
        - fetch:
            call: http
            with: { method: get, endpoint: "${ $env.SITE }" }
            timeout: { after: { seconds: 10 } }
            output: { as: { up: true } }
      catch:
        retry: { delay: { seconds: 1 }, backoff: { exponential: {} }, limit: { attempt: { count: 2 } } }
        do:
          # A POST goes through the ledger, so no crash sends this alert twice.
          - alert:
              call: http
              with:
                method: post
                endpoint: ${ $env.ALERT_URL }
                body: { text: '${ "\($env.SITE) is down: \($error.detail)" }' }
              output: { as: { up: false } }
