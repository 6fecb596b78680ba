"""Private names of Airflow's that ``sdk`` uses and does not change."""

from __future__ import annotations

from airflow_webhooks.shared.features import CANCEL_ON, POLL_WINDOW, WAITS
from airflow_webhooks.shared.seams import rely_on

_SUPERVISOR = "airflow.sdk.execution_time.supervisor:ActivitySubprocess"
_RUNNER = "airflow.sdk.execution_time.task_runner"
_CONTEXTS = "airflow.sdk.definitions._internal.contextmanager"

rely_on(
    "airflow.sdk.bases.operator:BaseOperatorMeta._apply_defaults",
    "airflow.sdk.bases.operator:BaseOperator.__init__._BaseOperatorMeta__param_names",
    feature=(CANCEL_ON, POLL_WINDOW),
    reason="Our arguments follow default_args and partial() as an operator's own do.",
)
rely_on(
    "airflow.sdk.definitions.mappedoperator:OperatorPartial._expand_called",
    feature=POLL_WINDOW,
    reason="A mapped task whose window is refused gets one error, and no warning.",
)
rely_on(
    f"{_CONTEXTS}:DagContext",
    f"{_CONTEXTS}:TaskGroupContext",
    feature=CANCEL_ON,
    reason="They give the default_args of a @task that has no operator yet.",
)
rely_on(
    f"{_SUPERVISOR}._exit_code",
    f"{_SUPERVISOR}._open_sockets",
    f"{_SUPERVISOR}._pending_terminal_state_msg",
    f"{_SUPERVISOR}._signal_subprocess",
    f"{_SUPERVISOR}._terminal_state",
    feature=CANCEL_ON,
    reason="The supervisor stops a cancelled task, and reports no outcome for it.",
)
rely_on(
    f"{_RUNNER}:RuntimeTaskInstance._ti_context_from_server",
    feature=CANCEL_ON,
    reason="The task's run tells whether anything can cancel the task.",
)
rely_on(
    f"{_RUNNER}:RuntimeTaskInstance._state_store_clear_owed",
    feature=CANCEL_ON,
    reason="A task whose success was refused keeps its stored state.",
    lines=("3.4",),
)
rely_on(
    f"{_RUNNER}:finalize",
    feature=CANCEL_ON,
    reason="It picks the callback and the listener by the state that our seam on run returns.",
)
rely_on(
    f"{_RUNNER}:_handle_trigger_dag_run",
    feature=CANCEL_ON,
    reason="It triggers a child after execute has raised, and lets the API server's refusal through.",
)
rely_on(
    "airflow.dag_processing.processor:_get_dag_with_task",
    feature=CANCEL_ON,
    reason="It finds the task whose callback is due.",
)
rely_on(
    "airflow.sdk.api.datamodels._generated:HITLDetailResponse",
    "airflow.sdk.bases.xcom:BaseXCom._set_xcom_in_db",
    feature=POLL_WINDOW,
    reason="A polling task announces its window, and reads the answer.",
)
rely_on(
    "airflow.sdk.definitions._internal.mixins:ResolveMixin",
    feature=WAITS,
    reason="It marks the arguments of a wait that are known only when the task runs.",
)
