"""Five quick pushes to one branch become one run."""

from __future__ import annotations

from webhooks_devel.demo.story import Story
from webhooks_devel.github import push

DAG_FILE = "publish.py"

_DAG = "publish"


def tell(story: Story) -> None:
    airflow = story.airflow

    story.scene("Five quick pushes to a branch become one run, of the last commit")
    commits = [letter * 40 for letter in "abcde"]
    sent = [story.send(f"push of {sha[:7]}", push(repository="my-org/manual", sha=sha)) for sha in commits]
    run_id = airflow.wait_for_run_of(_DAG, sent[-1])
    story.see_run("manual", _DAG, run_id, "success", {"upload": "success"})
    story.see_task_log("manual", _DAG, run_id, "upload", "Publishing eeeeeee, for 5 pushes")
    story.expect("The list of runs", [run["dag_run_id"] for run in airflow.api.runs(_DAG)], [run_id])
