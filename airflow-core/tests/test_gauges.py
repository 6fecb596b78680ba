import threading
from datetime import timedelta
from unittest import mock

import time_machine
from airflow._shared.timezones import timezone
from sqlalchemy import delete

from airflow_webhooks.core import background, telemetry
from airflow_webhooks.core.connections.switches import set_switch
from airflow_webhooks.core.db.tables import inbound_delivery
from webhooks_devel.dags import preview
from webhooks_devel.github import pull_request


def test_the_gauges_rise_and_go_back_to_zero(sync_dags, make_wait, stage, scheduler):
    def gauges():
        with mock.patch.object(telemetry, "stats") as stats:
            scheduler.step(timers=True)
        return dict(call.args for call in stats.gauge.call_args_list)

    sync_dags(preview())
    make_wait()
    stage.send(pull_request("closed", 8))
    assert gauges() == {"webhooks.open_waits": 1, "webhooks.pending_cancels": 1}
    stage.send(pull_request("closed", 7))
    scheduler.step()
    assert gauges() == {"webhooks.open_waits": 0, "webhooks.pending_cancels": 0}


def test_a_webhooks_silence_grows_past_the_cleaning_of_its_last_delivery(stage, settings):
    settings(names="github,new")
    [job] = (job for job in background.configured_jobs() if job.name == "silence")
    start = timezone.utcnow().replace(microsecond=0)

    def silences(seconds):
        stage.session.commit()
        with (
            mock.patch.object(telemetry, "stats") as stats,
            time_machine.travel(start + timedelta(seconds=seconds), tick=False),
        ):
            background.JobRunner(job, threading.Event()).run_if_due()
        return {
            call.kwargs["tags"]["webhook"]: call.args[1] for call in stats.gauge.call_args_list if call.kwargs
        }

    stage.send(pull_request("closed", 7), received_at=start - timedelta(seconds=100))
    assert silences(0) == {"github": 100, "new": 0}
    stage.send(pull_request("closed", 8), received_at=start + timedelta(seconds=5))
    assert silences(10) == {"github": 5, "new": 10}
    stage.session.execute(delete(inbound_delivery))
    set_switch("new", is_enabled=False, session=stage.session)
    assert silences(1000) == {"github": 995}
