from unittest import mock

from airflow_webhooks.core import telemetry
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
