"""A close that GitHub sends while the database is down still cancels its run."""

import contextlib

import pytest
import sqlalchemy as sa

from webhooks_devel.code_hosts import GitHubHost, posting_to
from webhooks_devel.databases import Postgres
from webhooks_devel.github import pull_request
from webhooks_devel.live import LiveAirflow
from webhooks_devel.waiting import wait_until

pytestmark = [pytest.mark.live, pytest.mark.ci_only, pytest.mark.postgres]

# Its pool does not exist, so the run stays under way with no worker.
DAG = """
from airflow.sdk import DAG, BaseOperator
from webhooks_devel.dags import CLOSED, LABELED

with DAG("preview", schedule=LABELED, cancel_on=[CLOSED], is_paused_upon_creation=False):
    BaseOperator(task_id="deploy", pool="nowhere")
"""


def test_a_close_during_an_outage_of_the_database_cancels_its_run(tmp_path):
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(Postgres())
        github = stack.enter_context(GitHubHost(lambda *_: 0))
        # With this interval, only the outage can bring the second recovery about.
        config = {("webhooks", "recovery_interval"): 3600, ("core", "parallelism"): 1}
        url = database.create_database()
        airflow = LiveAirflow(
            url, webhooks={"github": github.extras}, config=config, webhook_servers=1, home=tmp_path
        )
        stack.callback(airflow.close)
        github.endpoint = posting_to(f"{airflow.urls['webhooks-1']}/webhooks/github")
        engine = sa.create_engine(url, poolclass=sa.NullPool)

        def wait_for(query):
            def holds():
                with engine.connect() as connection:
                    return connection.exec_driver_sql(f"SELECT 1 FROM {query}").first()

            airflow.wait_until(query, holds)

        (airflow.dags_folder / "preview.py").write_text(DAG)
        airflow.cli("db", "migrate")
        airflow.cli("dags", "reserialize")
        airflow.start("scheduler-1", "webhooks-1")
        wait_for("webhook_job WHERE name = 'recovery' AND due_at > now() + interval '30 minutes'")
        assert github.send(pull_request("labeled", label="preview")).status == 202
        wait_for("dag_run WHERE state = 'running'")

        database.stop()
        closed = github.send(pull_request("closed"))
        assert closed.status == 503
        # Airflow's scheduler never outlives its database. Starting it again is the service manager's part.
        log = airflow.processes["scheduler-1"].log
        wait_until("the scheduler to give up", lambda: "Exception when executing" in log.read_text())
        database.start()
        airflow.restart("scheduler-1")

        wait_for("dag_run JOIN webhook_cancelled_run USING (dag_id, run_id) WHERE state = 'failed'")
        assert github.redelivered == [closed.delivery_id]
        assert github.extras["hook_token"] not in log.read_text()
