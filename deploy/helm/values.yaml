# Values for the chart apache-airflow/airflow, in a release named "airflow". See docs/kubernetes.md.
# No secret is in this file: each is named here, and kept in a Kubernetes Secret.

# Your own image: Airflow's, with airflow-webhooks installed. webhooks.yaml names the same image.
images:
  airflow:
    repository: registry.example.com/airflow
    tag: "3.3.2-1"
airflowVersion: "3.3.2"

# With LocalExecutor, tasks would inherit the webhooks' secrets from the scheduler's environment.
executor: CeleryExecutor

postgresql:
  enabled: false
data:
  metadataSecretName: airflow-metadata
fernetKeySecretName: airflow-fernet-key
apiSecretKeySecretName: airflow-api-secret-key
jwtSecretName: airflow-jwt-secret

config:
  webhooks:
    names: github
    public_url: https://hooks.example.com
    clean_interval: "3600"
    # Set this to "False" if you turn on pgbouncer, whose transaction mode passes no notifications.
    use_notifications: "True"
  metrics:
    # Sends tags, which the chart's StatsD exporter turns into the labels that the alerts need.
    statsd_influxdb_enabled: "True"

statsd:
  enabled: true

# Only components that run no Dag code get a webhook's connection. So it is not under "secret" or "extraEnv".
apiServer:
  env: &connections
    - name: AIRFLOW_CONN_WEBHOOK_GITHUB
      valueFrom:
        secretKeyRef: {name: airflow-webhooks, key: github}
scheduler:
  env: *connections
