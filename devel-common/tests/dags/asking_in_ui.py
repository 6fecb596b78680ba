"""Questions that the browser tests answer."""

from datetime import timedelta

from airflow.providers.standard.operators.hitl import ApprovalOperator, HITLOperator
from airflow.sdk import DAG, Param

WINDOW = timedelta(minutes=15)

with DAG("ui_approval"):
    ApprovalOperator(task_id="ask", subject="Deploy <b>now</b>?", response_poll_window=WINDOW)

with DAG("ui_rollout"):
    HITLOperator(
        task_id="ask",
        subject="Where should this release go?",
        body="All checks have passed.\nChoose one region or more.",
        options=["eu-west", "us-east", 'the "lab"'],
        defaults=["eu-west"],
        multiple=True,
        params={
            "replicas": Param(2, type="integer", minimum=1, description="How many to run in each region"),
            "build": Param(2**62 + 1, type="integer"),
            "tier": Param("canary", enum=["canary", "stable"]),
            "notify": Param(False, type="boolean"),
            "note": Param(None, type=["null", "string"]),
            "tags": Param(["web"], type="array"),
        },
        response_poll_window=WINDOW,
    )
