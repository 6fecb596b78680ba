"""What a chapter tells its story with: it acts, reads the facts back from Airflow, and says what it found."""

from __future__ import annotations

import time
from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from webhooks_devel.live import LiveAirflow
from webhooks_devel.rest import Json
from webhooks_devel.status_hosts import Shown

_COLORS = {"running": "cyan", "success": "green", "failed": "red", "skipped": "magenta"}
_COLORS |= {"queued": "yellow", "in_progress": "cyan", "cancelled": "red"}


class StoryError(AssertionError):
    """Something did not happen as the story says."""


class Story:
    def __init__(self, airflow: LiveAirflow, console: Console | None = None) -> None:
        self.airflow = airflow
        self._console = console or Console(highlight=False)
        self._began = time.monotonic()

    def scene(self, title: str) -> None:
        self._console.print(Text(f"\n{title}", "bold"))

    def say(self, who: str, what: str | Text) -> None:
        clock = f"{time.monotonic() - self._began:5.1f} s  "
        self._console.print(Text.assemble((clock, "dim"), (f"{who:<10}", "blue"), what), soft_wrap=True)

    def expect(self, what: str, found: object, wanted: object) -> None:
        if found != wanted:
            raise StoryError(f"{what} is {found!r}, not {wanted!r}")

    def send(self, what: str, payload: Json, event: str | None = None) -> str:
        """Post a signed delivery, and return its id."""
        answer = self.airflow.github.send(payload, event)
        self.expect(f"The status of the answer {answer.text}", answer.status_code, 202)
        self.say("GitHub", f"{what} -> {answer.status_code} {answer.json()['outcome']}")
        return answer.request.headers["X-GitHub-Delivery"]

    def see_run(
        self, who: str, dag_id: str, run_id: str, state: str, tasks: Mapping[str, str | None]
    ) -> Json:
        """Wait until a run and its tasks are in these states, and show them."""
        for task_id, task_state in tasks.items():
            if task_state:
                self.airflow.wait_for_task(dag_id, run_id, task_id, task_state)
        run = self.airflow.wait_for_run(dag_id, run_id, state)
        found = self.airflow.api.task_states(dag_id, run_id)
        self.expect(f"The state of the tasks of {who}", found, tasks)
        line = Text.assemble("run ", _colored(run["state"]), ":")
        for task_id in tasks:
            line += Text.assemble(f"  {task_id} ", _colored(found[task_id] or "not started"))
        self.say(who, line)
        return run

    def see_task_log(self, who: str, dag_id: str, run_id: str, task_id: str, start: str) -> None:
        self.say(who, f'log of {task_id}: "{self.airflow.wait_for_log(dag_id, run_id, task_id, start)}"')

    def see_check(self, who: str, sha: str, name: str, state: str) -> None:
        """Wait until the stand-in for GitHub has been told of this state, and show it."""
        host = self.airflow.statuses

        def shown() -> Shown | None:
            return now if (now := host.shows(sha, name)) and now.state == state else None

        description = self.airflow.wait_until(f"the check {name} to be {state}", shown).description
        self.say(who, Text.assemble(f"check {name} on {sha[:7]}: ", _colored(state), f' "{description}"'))

    def see_callback_log(self, who: str, dag_file: str, start: str) -> str:
        line = self.airflow.wait_for_callback_log(dag_file, start)
        self.say(who, f'log of the callback: "{line}"')
        return line


def _colored(state: str) -> tuple[str, str]:
    return state, _COLORS.get(state, "")
