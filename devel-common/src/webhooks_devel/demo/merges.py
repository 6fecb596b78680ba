"""A pull request has a preview, and a release that waits for its merge. One delivery settles both."""

from __future__ import annotations

from webhooks_devel.demo.story import Story
from webhooks_devel.github import pull_request

DAG_FILE = "merge_gate.py"
MERGED = 43

_PREVIEW = {"build": "success", "e2e": "running", "serve": "running"}


def tell(story: Story) -> None:
    airflow, who = story.airflow, f"PR #{MERGED}"

    story.scene(f"#{MERGED} gets a preview, and a release that waits for the merge on no worker")
    labels = {
        dag_id: story.send(f"{who} labeled {label}", pull_request("labeled", MERGED, label=label))
        for dag_id, label in (("preview", "deploy-preview"), ("merge_gate", "release-on-merge"))
    }
    preview, gate = (airflow.wait_for_run_of(dag_id, delivery) for dag_id, delivery in labels.items())
    story.see_run("preview", "preview", preview, "running", _PREVIEW)
    story.see_run("release", "merge_gate", gate, "running", {"merged": "awaiting_input", "release": None})

    story.scene("One merge resumes the release and cancels the preview")
    payload = pull_request("closed", MERGED, merged=True)
    merge = story.send(f"{who} merged", payload)
    run = story.see_run(
        "preview", "preview", preview, "failed", _PREVIEW | {"e2e": "failed", "serve": "failed"}
    )
    story.expect(
        "The preview's note", run["note"].partition(",")[0], f"Cancelled by webhook github delivery {merge}"
    )
    story.see_run("release", "merge_gate", gate, "success", {"merged": "success", "release": "success"})
    event = airflow.api.xcom("merge_gate", gate, "merged")
    story.expect(
        "The delivery in the gate's XCom", (event["delivery_id"], event["payload"]), (merge, payload)
    )
    commit = payload["pull_request"]["merge_commit_sha"]
    story.see_task_log("release", "merge_gate", gate, "release", f"Releasing {commit}")
