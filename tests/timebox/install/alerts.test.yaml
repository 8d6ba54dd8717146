# For `promtool test rules`, against the rules that the chart renders.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a standby alone is an absent operator, but a handover is not
    interval: 1m
    input_series:
      - {series: 'timebox_leader{job="timebox-system/timebox", pod="a"}', values: 1x10 stale}
      - {series: 'timebox_leader{job="timebox-system/timebox", pod="b"}', values: 0x12 1x20 0x30}
      - {series: 'timebox_leader{job="another/release"}', values: 1x60}
    promql_expr_test:
      - &silent {expr: &firing 'count by (alertname, namespace) (ALERTS{alertstate="firing"})', eval_time: 30m}
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - {labels: '{alertname="TimeboxOperatorAbsent"}', value: 1}

  - name: a healthy collection and a long restore are silent
    interval: 1m
    input_series:
      - &leader {series: 'timebox_leader{job="timebox-system/timebox"}', values: 1x200}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="orders", type="Ready"}', values: 1x200}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="audit", type="Ready", reason="Restoring"}', values: 0x200}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="orders", type="UpcomingReady"}', values: 0x5 1x200}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="orders", type="RetentionHealthy"}', values: 1x200}
      - {series: 'timebox_rotation_seconds{job="timebox-system/timebox", namespace="shop", collection="orders"}', values: 12000-60x200}
      - {series: 'timebox_retirement_overdue_seconds{job="timebox-system/timebox", namespace="shop", collection="orders"}', values: 0+60x200}
      - {series: 'timebox_account_full_seconds{job="timebox-system/timebox", namespace="shop", account="main"}', values: 9000000x200}
      - {series: 'timebox_events_total{job="timebox-system/timebox", namespace="shop", name="orders", reason="Deleted"}', values: 0+1x200}
      - {series: 'timebox_failures_total{job="timebox-system/timebox", namespace="shop", name="orders", reason="RateLimited"}', values: 0+1x200}
    promql_expr_test:
      - *silent
      - {expr: *firing, eval_time: 3h}

  - name: a missing next box warns, and pages as the rotation nears
    interval: 1m
    input_series:
      - *leader
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="orders", type="UpcomingReady", reason="Provisioning"}', values: 0x9 stale}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="shop", name="orders", type="UpcomingReady", reason="BudgetFull"}', values: _x10 0x190}
      - {series: 'timebox_rotation_seconds{job="timebox-system/timebox", namespace="shop", collection="orders"}', values: 25200-60x200}
    alert_rule_test:
      - alertname: TimeboxNextBoxMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: shop, name: orders}
            exp_annotations:
              summary: An upcoming database of shop/orders is not ready.
              runbook_url: https://wiki.example.com/timebox#timeboxnextboxmissing
      - {alertname: TimeboxRotationAtRisk, eval_time: 1h}
    promql_expr_test:
      - expr: *firing
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="TimeboxNextBoxMissing", namespace="shop"}', value: 1}
          - {labels: '{alertname="TimeboxRotationAtRisk", namespace="shop"}', value: 1}

  - name: lasting trouble fires, and a blip does not
    interval: 1m
    input_series:
      - *leader
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="a", kind="CouchAccount", name="main", type="Ready"}', values: 0x5 1x20 0x170}
      - {series: 'timebox_condition{job="timebox-system/timebox", namespace="b", name="orders", type="RetentionHealthy"}', values: 0x200}
      - {series: 'timebox_account_full_seconds{job="timebox-system/timebox", namespace="c", account="main"}', values: 2500000x200}
      - {series: 'timebox_retirement_overdue_seconds{job="timebox-system/timebox", namespace="d", collection="orders"}', values: 84600+60x200}
    promql_expr_test:
      - *silent
      - expr: *firing
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="TimeboxNotReady", namespace="a"}', value: 1}
          - {labels: '{alertname="TimeboxRetentionUnhealthy", namespace="b"}', value: 1}
          - {labels: '{alertname="TimeboxBudgetFilling", namespace="c"}', value: 1}
          - {labels: '{alertname="TimeboxRetirementStuck", namespace="d"}', value: 1}

  - name: the first occurrence fires for an hour, and so does a later one
    interval: 1m
    input_series:
      - *leader
      - {series: 'timebox_failures_total{job="timebox-system/timebox", namespace="a", name="orders", reason="VerificationFailed"}', values: _x40 1x100 2x60}
      - {series: 'timebox_events_total{job="timebox-system/timebox", namespace="b", name="orders", reason="Vanished"}', values: _x40 1x100 2x60}
    promql_expr_test:
      - *silent
      - expr: *firing
        eval_time: 41m
        exp_samples: &samples
          - {labels: '{alertname="TimeboxVerificationFailed", namespace="a"}', value: 1}
          - {labels: '{alertname="TimeboxBoxVanished", namespace="b"}', value: 1}
      - {expr: *firing, eval_time: 2h}
      - {expr: *firing, eval_time: 150m, exp_samples: *samples}
