# Alerts for airflow-webhooks, under the names that Prometheus's StatsD exporter gives. See docs/monitoring.md.
groups:
  - name: airflow-webhooks
    rules:
      # A counter's series begins at 1, and increase() misses that first event, which may be the only one.
      # So these rules subtract the value of 15 minutes ago, and take all of a series that is new or was reset.
      - record: webhook_status:airflow_webhooks_rejections:increase15m
        expr: |
          sum by (webhook, status) (
            airflow_webhooks_rejections - last_over_time(airflow_webhooks_rejections[1d] offset 15m) >= 0
            or airflow_webhooks_rejections
          )
      - record: dag_id_reason:airflow_webhooks_dropped_deliveries:increase15m
        expr: |
          sum by (dag_id, reason) (
            airflow_webhooks_dropped_deliveries
              - last_over_time(airflow_webhooks_dropped_deliveries[1d] offset 15m) >= 0
            or airflow_webhooks_dropped_deliveries
          )
      - record: dag_id:airflow_dagrun_failures:increase15m
        expr: |
          sum by (dag_id) (
            airflow_dagrun_duration_failed_count
              - last_over_time(airflow_dagrun_duration_failed_count[1d] offset 15m) >= 0
            or airflow_dagrun_duration_failed_count
          )
      - record: dag_id:airflow_webhooks_failed_by_cancel:increase15m
        expr: |
          sum by (dag_id) (
            airflow_webhooks_failed_by_cancel
              - last_over_time(airflow_webhooks_failed_by_cancel[1d] offset 15m) >= 0
            or airflow_webhooks_failed_by_cancel
          )
      - record: dag_id:airflow_dagrun_failures_less_cancels:increase15m
        expr: |
          dag_id:airflow_dagrun_failures:increase15m - dag_id:airflow_webhooks_failed_by_cancel:increase15m
          or dag_id:airflow_dagrun_failures:increase15m

      - alert: WebhookUnavailable
        expr: sum by (webhook) (webhook_status:airflow_webhooks_rejections:increase15m{status="503"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "Webhook {{ $labels.webhook }} answered 503, so deliveries may be lost."

      # Anybody can cause a refusal, and "other" counts the names that scanners guess.
      - alert: WebhookRefusals
        expr: webhook_status:airflow_webhooks_rejections:increase15m{status=~"4..", webhook!="other"} >= 3
        labels: {severity: warning}
        annotations:
          summary: "Webhook {{ $labels.webhook }} keeps answering {{ $labels.status }}."

      # The exporter keeps the last value of a webhook that was disabled. A served webhook's value keeps changing.
      - alert: WebhookSilent
        expr: |
          max by (webhook) (
            airflow_webhooks_seconds_since_delivery > 3 * 86400
            and changes(airflow_webhooks_seconds_since_delivery[10m]) > 0
          )
        labels: {severity: warning}
        annotations:
          summary: "Webhook {{ $labels.webhook }} has had no delivery for over three days."

      - alert: WebhookCancelsPending
        expr: max(airflow_webhooks_pending_cancels) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Cancels have been pending for five minutes, so their runs go on.

      # The other reasons are what a Dag asks for, such as a newer delivery replacing an older one.
      - alert: WebhookDeliveriesDropped
        expr: |
          dag_id_reason:airflow_webhooks_dropped_deliveries:increase15m{
            reason=~"marker_never_came|never_joined|topic_dropped"
          } > 0
        labels: {severity: warning}
        annotations:
          summary: "Deliveries got no run of {{ $labels.dag_id }}: {{ $labels.reason }}."

      - alert: WebhookStatusesFailing
        expr: max(airflow_webhooks_failing_statuses) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Commit statuses cannot be written.

      # A scrape can fall between the two metrics of one cancelled run, so the difference has to last.
      - alert: DagRunsFailed
        expr: dag_id:airflow_dagrun_failures_less_cancels:increase15m > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Runs of {{ $labels.dag_id }} failed that nobody cancelled."

      - alert: WebhookMetricsMissing
        expr: absent(changes(airflow_webhooks_seconds_since_delivery{webhook!=""}[10m]) > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No scheduler sends tagged metrics of webhooks, so the other alerts cannot be trusted.
