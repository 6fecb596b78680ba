# For: promtool test rules deploy/prometheus/rules.test.yaml
rule_files: [rules.yaml]
tests:
  - name: the very first 503 fires, and the alert ends 15 minutes later
    interval: 1m
    input_series:
      - {series: 'airflow_webhooks_rejections{webhook="github",status="503"}', values: _x5 1x30}
    alert_rule_test:
      - eval_time: 6m
        alertname: WebhookUnavailable
        exp_alerts: &unavailable
          - exp_labels: {webhook: github, severity: critical}
            exp_annotations: {summary: "Webhook github answered 503, so deliveries may be lost."}
      - {eval_time: 21m, alertname: WebhookUnavailable}

  - name: a gap in the scrapes does not fire, and a 503 after the exporter's restart does
    interval: 1m
    input_series:
      - {series: 'airflow_webhooks_rejections{webhook="github",status="503"}', values: 9x20 _x20 9x10 1x5}
    alert_rule_test:
      - {eval_time: 45m, alertname: WebhookUnavailable}
      - {eval_time: 54m, alertname: WebhookUnavailable, exp_alerts: *unavailable}

  - name: a wrong secret fires, unlike a stray request or guessed names
    interval: 1m
    input_series:
      - {series: 'airflow_webhooks_rejections{webhook="github",status="401"}', values: 1+1x10}
      - {series: 'airflow_webhooks_rejections{webhook="github",status="405"}', values: 1x10}
      - {series: 'airflow_webhooks_rejections{webhook="other",status="404"}', values: 1+50x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: WebhookRefusals
        exp_alerts:
          - exp_labels: {webhook: github, status: "401", severity: warning}
            exp_annotations: {summary: Webhook github keeps answering 401.}

  - name: silence fires for a served webhook, and not for a disabled one
    interval: 1m
    input_series:
      - {series: 'airflow_webhooks_seconds_since_delivery{webhook="github"}', values: 259000+60x20}
      - {series: 'airflow_webhooks_seconds_since_delivery{webhook="disabled"}', values: 300000x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: WebhookSilent}
      - eval_time: 10m
        alertname: WebhookSilent
        exp_alerts:
          - exp_labels: {webhook: github, severity: warning}
            exp_annotations: {summary: Webhook github has had no delivery for over three days.}
      - {eval_time: 20m, alertname: WebhookMetricsMissing}

  - name: pending cancels and failing statuses fire only if they last
    interval: 1m
    input_series:
      - {series: airflow_webhooks_pending_cancels, values: 4x2 0x5 1x30}
      - {series: airflow_webhooks_failing_statuses, values: 4x2 0x5 1x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: WebhookCancelsPending}
      - eval_time: 15m
        alertname: WebhookCancelsPending
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "Cancels have been pending for five minutes, so their runs go on."}
      - {eval_time: 15m, alertname: WebhookStatusesFailing}
      - eval_time: 25m
        alertname: WebhookStatusesFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Commit statuses cannot be written.}

  - name: a delivery that waited in vain fires, and one that was replaced does not
    interval: 1m
    input_series:
      - {series: 'airflow_webhooks_dropped_deliveries{dag_id="load",reason="marker_never_came"}', values: _x3 7x5}
      - {series: 'airflow_webhooks_dropped_deliveries{dag_id="load",reason="superseded"}', values: 1+1x8}
    alert_rule_test:
      - eval_time: 5m
        alertname: WebhookDeliveriesDropped
        exp_alerts:
          - exp_labels: {dag_id: load, reason: marker_never_came, severity: warning}
            exp_annotations: {summary: "Deliveries got no run of load: marker_never_came."}

  - name: failures fire, with or without cancels beside them, and cancels alone do not
    interval: 1m
    input_series:
      - {series: 'airflow_dagrun_duration_failed_count{dag_id="cancelled",run_type="manual"}', values: _x2 1x30}
      - {series: 'airflow_webhooks_failed_by_cancel{dag_id="cancelled"}', values: _x3 1x29}
      - {series: 'airflow_dagrun_duration_failed_count{dag_id="both",run_type="manual"}', values: _x2 3x30}
      - {series: 'airflow_webhooks_failed_by_cancel{dag_id="both"}', values: _x2 2x30}
      - {series: 'airflow_dagrun_duration_failed_count{dag_id="failed",run_type="manual"}', values: _x2 1x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: DagRunsFailed}
      - eval_time: 10m
        alertname: DagRunsFailed
        exp_alerts:
          - exp_labels: {dag_id: both, severity: warning}
            exp_annotations: {summary: Runs of both failed that nobody cancelled.}
          - exp_labels: {dag_id: failed, severity: warning}
            exp_annotations: {summary: Runs of failed failed that nobody cancelled.}
      - {eval_time: 20m, alertname: DagRunsFailed}

  - name: metrics without tags, or from a scheduler that has stopped, count as missing
    interval: 1m
    input_series:
      - {series: airflow_webhooks_seconds_since_delivery, values: 0+60x20}
      - {series: 'airflow_webhooks_seconds_since_delivery{webhook="github"}', values: 50x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: WebhookMetricsMissing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No scheduler sends tagged metrics of webhooks, so the other alerts cannot be trusted.
