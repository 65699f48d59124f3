# The dashboard's rows of panels, which templates/dashboard.yaml lays out. Each query stands under its legend.
# $CHOSEN matches the pods of the chosen pool, and $ROLE is the label that holds a pod's role.
- title: What clients see
  panels:
    - title: TTFT
      unit: s
      percentilesOf: baton_first_token_seconds
    - title: ITL
      unit: s
      percentilesOf: baton_inter_token_seconds
    - title: End-to-end latency
      unit: s
      percentilesOf: baton_request_seconds
    - title: Requests, by outcome
      unit: reqps
      stacked: true
      queries:
        '{{outcome}}': sum by (outcome) (rate(baton_requests_total{$CHOSEN}[$__rate_interval]))
    - title: Refusals
      unit: reqps
      stacked: true
      queries:
        '{{code}}': sum by (code) (rate(baton_refusals_total{$CHOSEN}[$__rate_interval]))
    - title: Tokens
      description: Counted when their request ends.
      unit: cps
      queries:
        prompts: sum(rate(baton_input_tokens_total{$CHOSEN}[$__rate_interval]))
        answers: sum(rate(baton_output_tokens_total{$CHOSEN}[$__rate_interval]))

- title: Queues
  panels:
    - title: Time in queues
      unit: s
      percentilesOf: baton_queue_seconds
    - title: Open requests
      description: Waiting for a worker, queued on one, or running.
      stacked: true
      queries:
        '{{state}}': sum by (state) (baton_open_requests{$CHOSEN})
    - title: Ready workers
      description: As counted by the router that sees the most.
      queries:
        '{{role}}': max by (role) (baton_ready_workers{$CHOSEN})
    - title: Requests waiting on workers
      description: The role with the queue is the one to grow.
      queries:
        '{{$ROLE}}': sum by ($ROLE) (baton_worker_requests{$CHOSEN, state="waiting"})
    - title: Requests running on each worker
      queries:
        '{{pod}}': sum by (pod) (baton_worker_requests{$CHOSEN, state="running"})
    - title: Prompt tokens yet to compute
      queries:
        '{{$ROLE}}': sum by ($ROLE) (baton_worker_queued_tokens{$CHOSEN})

- title: KV cache
  panels:
    - title: Pages of prefill
      stacked: true
      queries:
        '{{state}}': sum by (state) (baton_kv_pages{$CHOSEN, $ROLE="prefill"})
    - title: Pages of decode
      stacked: true
      queries:
        '{{state}}': sum by (state) (baton_kv_pages{$CHOSEN, $ROLE="decode"})
    - title: Prompt tokens found in a cache
      description: As a share of the prompt tokens that each role admitted.
      unit: percentunit
      queries:
        '{{$ROLE}}, device': >-
          sum by ($ROLE) (rate(baton_prefix_cache_hit_tokens_total{$CHOSEN}[$__rate_interval]))
          / sum by ($ROLE) (rate(baton_prompt_tokens_admitted_total{$CHOSEN}[$__rate_interval]))
        '{{$ROLE}}, {{tier}}': >-
          sum by ($ROLE, tier) (rate(baton_tier_hit_tokens_total{$CHOSEN}[$__rate_interval]))
          / on ($ROLE) group_left sum by ($ROLE) (rate(baton_prompt_tokens_admitted_total{$CHOSEN}[$__rate_interval]))
    - title: Prompt tokens computed
      description: What decode computes was not sent to a prefill worker.
      unit: cps
      stacked: true
      queries:
        '{{$ROLE}}': sum by ($ROLE) (rate(baton_prompt_tokens_computed_total{$CHOSEN}[$__rate_interval]))
    - title: Tiers
      description: The bytes that the fullest worker holds in each tier. It is empty for a pool with no tiers.
      unit: bytes
      queries:
        '{{tier}}': max by (tier) (baton_tier_bytes{$CHOSEN})
    - title: Retractions
      description: Requests sent back to the queue for lack of pages.
      unit: reqps
      queries:
        '{{$ROLE}}': sum by ($ROLE) (rate(baton_retractions_total{$CHOSEN}[$__rate_interval]))

- title: Transfers and faults
  panels:
    - title: KV received by decode
      unit: Bps
      queries:
        all: sum(rate(baton_kv_transfer_bytes_total{$CHOSEN, $ROLE="decode"}[$__rate_interval]))
        while prefill computed: >-
          sum(rate(baton_kv_transfer_overlapped_bytes_total{$CHOSEN, $ROLE="decode"}[$__rate_interval]))
    - title: Handover
      description: The KV transfer time after a prompt's last layer, which prefill did not overlap.
      unit: s
      percentilesOf: baton_kv_handover_seconds
    - title: Bandwidth, by path
      description: The bandwidth of the slowest worker on each path, while its writes are in flight.
      unit: Bps
      queries:
        '{{path}}': min by (path) (baton_kv_transfer_bytes_per_second{$CHOSEN})
    - title: Transfers
      unit: ops
      stacked: true
      queries:
        '{{outcome}}': sum by (outcome) (rate(baton_kv_transfers_total{$CHOSEN, $ROLE="decode"}[$__rate_interval]))
    - title: Resumptions
      unit: reqps
      stacked: true
      queries:
        '{{cause}}': sum by (cause) (rate(baton_resumptions_total{$CHOSEN}[$__rate_interval]))
    - title: Failures of stores
      description: It is empty for a pool with no tiers and no shared queue.
      unit: ops
      queries:
        '{{tier}} tier': sum by (tier) (rate(baton_tier_failures_total{$CHOSEN}[$__rate_interval]))
        shared queue bypassed: sum(rate(baton_shared_queue_bypassed_total{$CHOSEN}[$__rate_interval]))
