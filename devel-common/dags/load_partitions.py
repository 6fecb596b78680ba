"""Loads each partition of every table in the bucket ``lake``, once its job has written ``_SUCCESS``."""

from datetime import timedelta

from airflow.sdk import task

from airflow_webhooks.sdk import Glob, PerKey, WebhookTopic, dag, get_webhook_deliveries

MARKER = Glob("**/_SUCCESS")


@dag(
    schedule=WebhookTopic(
        "minio/lake/*/ObjectCreated", match={"object": [Glob("**.parquet"), MARKER]}, key=["bucket", "folder"]
    ),
    webhook_runs=PerKey(overlap="queue", until={"object": MARKER}, debounce=timedelta(seconds=2)),
)
def load_partitions():
    @task
    def overwrite():
        deliveries = get_webhook_deliveries()
        # A file that was written twice has two deliveries.
        files = {name for one in deliveries for name in one.values("object") if name.endswith(".parquet")}
        table, _, partition = deliveries[-1].values("folder")[0].partition("/")
        print(f"Overwriting {partition} of {table} with {len(files)} files")

    overwrite()


load_partitions()
