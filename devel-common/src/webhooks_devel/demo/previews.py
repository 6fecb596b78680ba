"""Two pull requests get a preview. One gets a new commit and is closed, and the other goes on."""

from __future__ import annotations

from webhooks_devel.demo.story import Story
from webhooks_devel.github import REPOSITORY, pull_request

DAG_FILE = "preview.py"
CLOSED, OPEN = 41, 42

_DAG = "preview"
_LABEL = "deploy-preview"
_AT_WORK = {"build": "success", "e2e": "running", "serve": "running"}


def tell(story: Story) -> None:
    airflow, who, key = story.airflow, f"PR #{CLOSED}", f"{REPOSITORY}#{CLOSED}"

    story.scene(f"Two pull requests get the label {_LABEL}, and a run each")
    labels = {
        number: story.send(f"PR #{number} labeled", pull_request("labeled", number, label=_LABEL))
        for number in (CLOSED, OPEN)
    }
    runs = {number: airflow.wait_for_run_of(_DAG, delivery) for number, delivery in labels.items()}
    story.expect("The number of runs", len(set(runs.values())), 2)
    for number, run_id in runs.items():
        story.see_run(f"PR #{number}", _DAG, run_id, "running", _AT_WORK)
        airflow.wait_for_log(_DAG, run_id, "e2e", "Testing")
        story.see_task_log(
            f"PR #{number}", _DAG, run_id, "serve", f"Serving the preview of {REPOSITORY}#{number}"
        )

    story.scene(f"A new commit on #{CLOSED} skips its tests")
    push = story.send(
        f"{who} has a new commit", pull_request("synchronize", CLOSED, sha="c0ffee" * 6 + "0000")
    )
    story.see_run(who, _DAG, runs[CLOSED], "running", _AT_WORK | {"e2e": "skipped"})
    story.see_task_log(who, _DAG, runs[CLOSED], "e2e", f"Cancelled by webhook github delivery {push}")

    story.scene(f"Closing #{CLOSED} fails its run, and stops the work")
    close = story.send(f"{who} closed", pull_request("closed", CLOSED))
    run = story.see_run(who, _DAG, runs[CLOSED], "failed", _AT_WORK | {"e2e": "skipped", "serve": "failed"})
    story.expect(
        "The run's note", run["note"].partition(",")[0], f"Cancelled by webhook github delivery {close}"
    )
    story.say(who, f'note on the run: "{run["note"]}"')
    story.see_task_log(who, _DAG, runs[CLOSED], "serve", f"Taking down the preview of {key}")
    line = story.see_callback_log(who, DAG_FILE, f"The preview of {key} ended")
    story.expect("The reason that the callback saw", line.rpartition(" ")[2], "cancelled")

    commit = pull_request("labeled", CLOSED)["pull_request"]["head"]["sha"]
    story.see_check(who, commit, f"airflow/{_DAG}", "cancelled")

    story.scene(f"#{OPEN} goes on")
    story.see_run(f"PR #{OPEN}", _DAG, runs[OPEN], "running", _AT_WORK)
