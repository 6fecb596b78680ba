"""
Plays an Airflow that one seam does not fit, for each seam in turn, and prints what worked as JSON lines.

Airflow is loaded once with no seam attached, which gives the stock result. Then each fork attaches the rest.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from datetime import timedelta
from types import ModuleType

from airflow_webhooks.shared import features, seams

seams.register_post_import_hook = lambda *_: None

from airflow import settings  # noqa: E402
from airflow.dag_processing import collection  # noqa: E402
from airflow.providers.standard.operators.hitl import ApprovalOperator  # noqa: E402
from airflow.sdk import DAG, task  # noqa: E402
from airflow.sdk.execution_time import supervisor  # noqa: E402
from airflow.serialization.serialized_objects import LazyDeserializedDAG  # noqa: E402

from airflow_webhooks.sdk import WaitForWebhookOperator, WebhookMatch, WebhookTopic  # noqa: E402
from webhooks_devel import components  # noqa: E402
from webhooks_devel.dags import Work  # noqa: E402
from webhooks_devel.github import pull_request  # noqa: E402
from webhooks_devel.stage import Stage  # noqa: E402
from webhooks_devel.tables import Snapshot  # noqa: E402


def trigger(dag_id, session, **options):
    from airflow.api.common.trigger_dag import trigger_dag
    from airflow.utils.types import DagRunTriggeredByType

    by = DagRunTriggeredByType.REST_API
    run = trigger_dag(dag_id, triggered_by=by, replace_microseconds=False, session=session, **options)
    session.commit()
    return run


def plain(session):
    @task
    def double(number):
        return number * 2

    with DAG("plain", default_args={"retries": 1}) as dag:
        first = double(1).operator
    with DAG("mapped") as mapped:
        double.partial().expand(number=[1]) >> Work.partial(task_id="work").expand(item=[1])
        ApprovalOperator(task_id="ask", subject="s")
    components.write_dags(dag, mapped)
    run, scheduler = trigger("plain", session), components.Scheduler(session)
    scheduler.step()
    supervisor.run_task_in_process(scheduler.executor.workloads[-1].ti, first)
    scheduler.step()
    return [run.state, *(LazyDeserializedDAG.from_dag(each).hash for each in (dag, mapped))]


def topics(session):
    with DAG("started", schedule=WebhookTopic("github/*/pull_request/labeled")) as dag:
        Work(task_id="work")
    components.write_dags(dag)
    stage = Stage(session)
    stage.send(pull_request("labeled", 7, label="preview"))
    components.Scheduler(session).step()
    assert "started" in [run.dag_id for run in stage.runs()]


def cancel_on(session):
    closed = WebhookMatch("github", match={"action": "closed"}, correlation_key_conf="pr")
    with DAG("cancelled", cancel_on=closed) as dag:
        Work(task_id="work")
    components.write_dags(dag)
    payload = pull_request("closed", 8)
    run = trigger("cancelled", session, conf={"pr": "my-org/web#8"})
    Stage(session).send(payload)
    components.Scheduler(session).step()
    assert run.state == "failed"


def waits(session):
    with DAG("waiting") as dag:
        WaitForWebhookOperator(task_id="wait", webhook="github", match={"number": 7})
    components.write_dags(dag)


def poll_window(session):
    with DAG("polling") as dag:
        ApprovalOperator(task_id="ask", subject="s", response_poll_window=timedelta(seconds=5))
    components.write_dags(dag)


USES = {
    features.TOPICS: topics,
    features.CANCEL_ON: cancel_on,
    features.WAITS: waits,
    features.POLL_WINDOW: poll_window,
}


def outcome(use):
    with settings.NonScopedSession() as session:
        try:
            return use(session)
        except seams.SeamError as error:
            return f"Refused: {error}"
        except Exception:
            return traceback.format_exc()


def play(misfits):
    for seam in seams.declared():
        seam.attach(ModuleType("changed") if seam in misfits else sys.modules[seam.module])
    components.update_dag_parsing_results_in_db = collection.update_dag_parsing_results_in_db
    del supervisor.in_process_api_server().transport  # Its thread is the parent's.
    return {
        "targets": [seam.target for seam in misfits],
        "features": [feature for seam in misfits for feature in seam.features],
        "plain": outcome(plain),
        "uses": {feature: outcome(use) for feature, use in USES.items()},
    }


def main(results):
    for seam in seams.declared():
        importlib.import_module(seam.module)
    snapshot = Snapshot(settings.get_engine())
    print(json.dumps(outcome(plain)), file=results, flush=True)
    for use in USES.values():  # None works yet, but what they load need not be loaded by every fork.
        outcome(use)
    importlib.import_module("airflow_webhooks.core.scheduler")
    gc.freeze()
    # Nothing is attached to a name that we only rely on, so those of the same features all play alike.
    unlike = {seam if seam.changes_airflow else seam.features: seam for seam in seams.declared()}
    for misfits in [[], seams.declared(), *([seam] for seam in unlike.values())]:
        snapshot.restore()
        settings.get_engine().dispose()
        if not (child := os.fork()):
            print(json.dumps(play(misfits)), file=results, flush=True)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        main(file)
    os._exit(0)  # Airflow's exit handler cannot close the connections of its in-process server.
