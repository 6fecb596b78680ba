"""Tasks with ``run_as_user``, in a run that a delivery starts and another resumes."""

import getpass
import os
import tempfile
from pathlib import Path

from airflow.sdk import (
    DAG,
    WaitForWebhookOperator,
    WebhookTopic,
    get_parsing_context,
    get_webhook_delivery,
    task,
)

REPOSITORY = "my-org/impersonating"

# Tests cannot count on a real sudo. This one stays the same user, but starts the program as that does.
if get_parsing_context().task_id:
    sudo = Path(tempfile.mkdtemp(dir=os.environ["AIRFLOW_HOME"]), "sudo")
    sudo.write_text('#!/bin/sh\nshift 4\nSUDO_USER=tester exec "$@"\n')
    sudo.chmod(0o755)
    os.environ["PATH"] = f"{sudo.parent}{os.pathsep}{os.environ['PATH']}"

with DAG("impersonating", schedule=WebhookTopic(f"github/{REPOSITORY}/pull_request/opened")):

    @task
    def read(triggering_asset_events=None):
        [[event]] = triggering_asset_events.values()
        notes = get_webhook_delivery().payload["notes"], event.extra["payload"]["notes"]
        return [os.environ.get("SUDO_USER"), *map(len, notes)]

    read.override(task_id="as_another", run_as_user="another")()
    read.override(task_id="as_itself", run_as_user=getpass.getuser())()
    WaitForWebhookOperator(
        task_id="gate",
        webhook="github",
        match={"repository": REPOSITORY, "action": "reopened"},
        timeout=3600,
        run_as_user="another",
    )
