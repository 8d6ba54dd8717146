# A Prometheus rule file as it stands. The chart fills in its own job name and the runbook's URL.
# Rules aggregate the pod and the reason away, so that a change of either does not restart `for`.
groups:
  - name: timebox
    rules:
      - alert: TimeboxOperatorAbsent
        expr: absent(timebox_leader{job="timebox"} == 1)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No Timebox operator is leading, so nothing rotates.
          runbook_url: docs/runbook.md#timeboxoperatorabsent

      - alert: TimeboxNotReady
        expr: max by (namespace, kind, name) (timebox_condition{job="timebox", type="Ready", reason!="Restoring"}) != 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} is not ready."
          runbook_url: docs/runbook.md#timeboxnotready

      - alert: TimeboxNextBoxMissing
        expr: max by (namespace, name) (timebox_condition{job="timebox", type="UpcomingReady"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An upcoming database of {{ $labels.namespace }}/{{ $labels.name }} is not ready.
          runbook_url: docs/runbook.md#timeboxnextboxmissing

      - alert: TimeboxRotationAtRisk
        expr: |
          max by (namespace, name) (timebox_condition{job="timebox", type="UpcomingReady"}) != 1
          and on (namespace, name)
          label_replace(timebox_rotation_seconds{job="timebox"}, "name", "$1", "collection", "(.*)") < 6 * 3600
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} rotates within six hours, and its next database may not be ready."
          runbook_url: docs/runbook.md#timeboxrotationatrisk

      - alert: TimeboxBudgetFilling
        expr: min by (namespace, account) (timebox_account_full_seconds{job="timebox"}) < 30 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The database budget of {{ $labels.namespace }}/{{ $labels.account }} runs out within 30 days.
          runbook_url: docs/runbook.md#timeboxbudgetfilling

      - alert: TimeboxRetentionUnhealthy
        expr: max by (namespace, name) (timebox_condition{job="timebox", type="RetentionHealthy"}) == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Something keeps the databases of {{ $labels.namespace }}/{{ $labels.name }} from retiring.
          runbook_url: docs/runbook.md#timeboxretentionunhealthy

      - alert: TimeboxRetirementStuck
        expr: max by (namespace, collection) (timebox_retirement_overdue_seconds{job="timebox"}) > 86400
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A database of {{ $labels.namespace }}/{{ $labels.collection }} has been due to retire for over a day.
          runbook_url: docs/runbook.md#timeboxretirementstuck

      # A counter first appears with the value 1, which increase() does not see.
      - alert: TimeboxVerificationFailed
        expr: |
          count by (namespace, name) (
            increase(timebox_failures_total{job="timebox", reason="VerificationFailed"}[1h]) > 0
            or (timebox_failures_total{job="timebox", reason="VerificationFailed"}
                unless timebox_failures_total offset 1h)
          )
        labels: {severity: warning}
        annotations:
          summary: An archive of {{ $labels.namespace }}/{{ $labels.name }} failed verification.
          runbook_url: docs/runbook.md#timeboxverificationfailed

      - alert: TimeboxBoxVanished
        expr: |
          count by (namespace, name) (
            increase(timebox_events_total{job="timebox", reason="Vanished"}[1h]) > 0
            or (timebox_events_total{job="timebox", reason="Vanished"} unless timebox_events_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: A database of {{ $labels.namespace }}/{{ $labels.name }} is gone, and Timebox did not delete it.
          runbook_url: docs/runbook.md#timeboxboxvanished
