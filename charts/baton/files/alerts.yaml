# templates/alerts.yaml fills in the words in capitals:
#   $WATCHED   matches the pods of this release's pools    $POOL   the labels that tell one pool from another
#   $OPERATOR  matches its operator                        $NAME   a pool's namespace and name, for a message
- alert: BatonNoDecodeWorker
  # A pool that sleeps has none either, but then nobody waits.
  expr: |
    max by ($POOL) (baton_ready_workers{$WATCHED, role="decode"}) == 0
    and on ($POOL) (
      baton_open_requests{$WATCHED, state="waiting"} > 0
      or increase(baton_refusals_total{$WATCHED, code="unavailable"}[5m]) > 0
    )
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: Pool $NAME has requests and no ready decode worker.
    description: >-
      Run `kubectl describe bpool`, which says why its pods do not start. If it is waking and the model takes this long
      to load, give it a cache claim, or keep decode.replicas above 0.

- alert: BatonRequestsFailing
  expr: |
    sum by ($POOL) (rate(baton_requests_total{$WATCHED, outcome=~"internal_error|transfer_failed|worker_lost"}[5m]))
    / sum by ($POOL) (rate(baton_requests_total{$WATCHED}[5m])) > 0.05
  for: 10m
  labels: {severity: critical}
  annotations:
    summary: '{{ $value | humanizePercentage }} of the requests of pool $NAME fail.'
    description: >-
      Read the router's log for their codes. For transfer_failed, let workers reach each other on every TCP port. For
      worker_lost and internal_error, read the workers' logs.

- alert: BatonRefusing
  expr: |
    sum by ($POOL) (rate(baton_refusals_total{$WATCHED, code="overloaded"}[5m]))
    > 0.05 * (
      sum by ($POOL) (rate(baton_refusals_total{$WATCHED, code="overloaded"}[5m]))
      + sum by ($POOL) (rate(baton_request_seconds_count{$WATCHED}[5m]))
    )
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: Pool $NAME answers over 5% of its requests with 429.
    description: Raise replicas or maxReplicas of the role whose workers have requests waiting.

- alert: BatonSlowFirstTokens
  expr: |
    histogram_quantile(0.9, sum by ($POOL, le) (rate(baton_first_token_seconds_bucket{$WATCHED}[5m])))
    > $FIRST_TOKEN_SECONDS
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The p90 TTFT of pool $NAME is {{ $value | humanizeDuration }}.
    description: >-
      Compare queueing and handover on the dashboard. If requests queue, add workers to the role that holds them. If
      the handover is long, check that KV takes the path that you meant it to.

- alert: BatonSlowTokens
  expr: |
    histogram_quantile(0.9, sum by ($POOL, le) (rate(baton_inter_token_seconds_bucket{$WATCHED}[5m])))
    > $INTER_TOKEN_SECONDS
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The p90 ITL of pool $NAME is {{ $value | humanizeDuration }}.
    description: >-
      Add decode workers, or lower decode.engine.maxRequests. If decode prefills long prompts itself, add prefill
      workers or set targets.interTokenMs.

- alert: BatonSlowPath
  expr: max by ($POOL, pod, kind) (baton_slow_path{$WATCHED}) > 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: '{{ $labels.pod }} of pool $NAME has fallen back to a slower path for {{ $labels.kind }}.'
    description: >-
      Run `kubectl describe bpool`, whose Degraded condition has the cause, or read the pod's log. Fix it, and delete the pod.

- alert: BatonNoPrefillWorker
  expr: |
    max by ($POOL) (baton_ready_workers{$WATCHED, role="prefill"}) == 0
    and on ($POOL) up{$WATCHED, serving_baton_dev_role="prefill"}
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: Pool $NAME has prefill pods, and none is ready.
    description: >-
      Decode reads the prompts meanwhile, unless routing.disaggregate is always. Run `kubectl describe bpool` for the cause.

- alert: BatonPodUnreachable
  expr: max by ($POOL, pod) (up{$WATCHED}) == 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Prometheus cannot scrape {{ $labels.pod }} of pool $NAME.
    description: >-
      Run `kubectl describe pod` to see if it crashes. If it runs, add Prometheus to the chart's networkPolicy.metricsFrom.

- alert: BatonStreamsInterrupted
  # One lost worker leaves the window before the alert fires.
  expr: sum by ($POOL, cause) (increase(baton_resumptions_total{$WATCHED, cause=~"lost|transfer"}[10m])) > 0
  for: 20m
  labels: {severity: warning}
  annotations:
    summary: Requests of pool $NAME keep being resumed, with the cause {{ $labels.cause }}.
    description: >-
      For lost, look for workers that restart or run out of memory. For transfer, check the network between workers.

- alert: BatonRetracting
  expr: |
    sum by ($POOL) (rate(baton_retractions_total{$WATCHED}[5m]))
    > 0.05 * sum by ($POOL) (rate(baton_request_seconds_count{$WATCHED}[5m]))
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Pool $NAME runs out of KV pages, and computes requests again.
    description: Add decode workers, raise decode.engine.kvCacheTokens, or lower decode.engine.maxRequests.

- alert: BatonPagesQuarantined
  expr: |
    sum by ($POOL, pod) (baton_kv_pages{$WATCHED, state="quarantined"})
    / sum by ($POOL, pod) (baton_kv_pages{$WATCHED}) > 0.1
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: '{{ $value | humanizePercentage }} of the pages of {{ $labels.pod }} in pool $NAME are in quarantine.'
    description: >-
      A peer fell silent in a transfer, and might still write to them. Mend the network, or if that node is gone for
      good, delete this pod. Its streams move to another.

- alert: BatonTierFailing
  expr: sum by ($POOL, tier) (increase(baton_tier_failures_total{$WATCHED}[5m])) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The {{ $labels.tier }} tier of pool $NAME keeps failing.
    description: Prompts are computed instead of loaded. Read a worker's log for the cause, such as a full disk or Redis.

- alert: BatonSharedQueueDown
  expr: min by ($POOL) (baton_shared_queue_up{$WATCHED}) == 0
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: A router of pool $NAME cannot use the shared queue.
    description: It serves on, but its requests would end with it. Check that Redis can be reached and is not full.

- alert: BatonPoolNotReady
  # It also covers a pool with no pod to scrape.
  expr: max by (job) (baton_operator_pools{$OPERATOR, ready="false"}) > 0
  for: 30m
  labels: {severity: warning}
  annotations:
    summary: '{{ $value }} of the pools of {{ $labels.job }} are not ready.'
    description: Run `kubectl get bpool --all-namespaces -o wide`, which says which and why.

- alert: BatonOperatorDown
  expr: absent(up{$OPERATOR} == 1)
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: Prometheus cannot scrape Baton's operator.
    description: >-
      Without it pools serve on, but neither scale, wake nor roll out. Read its pod's log. If it runs, check that
      Prometheus selects the chart's PodMonitors.
