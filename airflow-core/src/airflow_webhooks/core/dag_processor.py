"""Our part of storing freshly parsed Dags: import errors, Dag warnings, and the rows that deliveries read."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any

from airflow.models.dag import DagModel
from airflow.models.dagbag import DagPriorityParsingRequest
from airflow.models.dagbundle import DagBundleModel
from airflow.models.dagwarning import DagWarning
from cachetools.func import ttl_cache
from sqlalchemy import event, select
from sqlalchemy.orm import with_loader_criteria

from airflow_webhooks.core.cancels.conditions import cancel_on_of, sync_conditions
from airflow_webhooks.core.compat import WARNING_TYPE, batches_events
from airflow_webhooks.core.connections import validation
from airflow_webhooks.core.connections.switches import is_known, known_names
from airflow_webhooks.core.db.absent_dags import is_present_or_expected
from airflow_webhooks.core.db.manager import NOT_MIGRATED, is_migrated
from airflow_webhooks.core.db.statements import insert_missing
from airflow_webhooks.core.db.teams import has_teams
from airflow_webhooks.core.per_key.mistakes import on_group, on_until, ways_of, why_idle
from airflow_webhooks.core.per_key.policies import sync_policies, webhook_runs_of
from airflow_webhooks.core.starts.filters import filters_of, sync_filters
from airflow_webhooks.core.starts.keys import add_missing_keys
from airflow_webhooks.core.starts.requeueing import requeueing
from airflow_webhooks.core.starts.subscribers import takes_deliveries
from airflow_webhooks.core.statuses.declared import status_warnings, sync_declared, webhook_status_of
from airflow_webhooks.core.waits.gates import announce_gates
from airflow_webhooks.shared import commit_status, conditions, gates, per_key, topics, waits
from airflow_webhooks.shared.features import CANCEL_ON, TOPICS
from airflow_webhooks.shared.naming import TOPIC_GROUP
from airflow_webhooks.shared.seams import problems

if TYPE_CHECKING:
    from airflow.serialization.serialized_objects import LazyDeserializedDAG
    from sqlalchemy.orm import ORMExecuteState, Session

    from airflow_webhooks.core.connections.webhook import Webhook

SHARED_RUNS = (
    "This Dag's schedule puts several deliveries in one run, and cancel_on stops it for any one of them. "
    "The others then wait for a new run, which begins their work anew. "
    "To give each delivery its own run, join topics with | rather than & or a list, and do not batch events. "
    "To share runs only among deliveries about one key, set webhook_runs=PerKey()."
)

# Every file is parsed again and again, and a secrets backend may charge for each read.
_recent_webhook = ttl_cache(ttl=60)(validation.readable_webhook)

_MOST_REPARSED = 100


def vet_dags(
    bundle_name: str,
    dags: Collection[LazyDeserializedDAG],
    import_errors: dict[tuple[str, str], str],
    warnings: set[DagWarning],
    *,
    session: Session,
) -> tuple[list[LazyDeserializedDAG], set[DagWarning]]:
    """Return the Dags to store and their warnings. A feature that cannot work is an import error."""
    accepted, warnings = [], set(warnings)
    parsed = functools.cache(lambda: {dag.dag_id: (webhook_runs_of(dag), filters_of(dag)) for dag in dags})
    team = DagBundleModel.get_team_name(bundle_name, session=session) if has_teams() else None
    for dag in dags:
        try:
            messages = _vet(dag, team, parsed, session)
        except ValueError as error:
            import_errors[bundle_name, dag.relative_fileloc] = f"Dag {dag.dag_id!r}: {error}"
            warnings = {warning for warning in warnings if warning.dag_id != dag.dag_id}
            continue
        if messages:
            _add_warning(warnings, dag.dag_id, messages)
        accepted.append(dag)
    return accepted, warnings


@contextlib.contextmanager
def storing(dags: Collection[LazyDeserializedDAG], *, session: Session) -> Iterator[None]:
    """The block is Airflow's writing of the Dags. Our rows go into the same transaction."""
    if not dags or not is_migrated(session=session):
        yield
        return
    with requeueing(dags, session=session):
        yield
        changed = sync_filters(dags, session=session)
    announce_gates([gate for dag in dags for _, gate in gates.declared_in(dag.data["dag"])], session=session)
    add_missing_keys(changed | sync_conditions(dags, session=session), session=session)
    sync_policies(dags, changed, session=session)
    sync_declared(dags, session=session)


@contextlib.contextmanager
def hiding_expected_dags(session: Session) -> Iterator[None]:
    """Hide from the block the stale Dags that still queue deliveries, so that Airflow keeps their topics."""
    if not is_migrated(session=session):
        yield
        return
    is_kept = is_present_or_expected & takes_deliveries(known_names(session=session))

    def hide(state: ORMExecuteState) -> None:
        if state.is_select:
            state.statement = state.statement.options(with_loader_criteria(DagModel, ~is_kept))

    event.listen(session, "do_orm_execute", hide)
    try:
        yield
    finally:
        event.remove(session, "do_orm_execute", hide)


def reparse_dags_warned_of(webhook: str, *, session: Session) -> None:
    """Have the Dags with the warning that this webhook is not served parsed now, so that the warning goes."""
    files = select(DagModel.bundle_name, DagModel.relative_fileloc).where(
        DagModel.dag_id == DagWarning.dag_id,
        DagModel.relative_fileloc.is_not(None),
        DagWarning.message.contains(f"the webhook {webhook!r} is not ", autoescape=True),
    )
    for file in session.execute(files.distinct().limit(_MOST_REPARSED)).all():
        insert_missing(DagPriorityParsingRequest.__table__, [file._asdict()], session=session)


def _vet(
    dag: LazyDeserializedDAG, team: str | None, parsed: Callable[[], Any], session: Session
) -> list[str]:
    """Return a Dag's warnings, or raise ``ValueError``."""
    data = dag.data["dag"]
    assets = list(_assets(data.get("timetable")))
    names = [asset["name"] for asset in assets if asset.get("group") == TOPIC_GROUP]
    for key, what in (
        (conditions.SERIALIZED_KEY, "cancel_on"),
        (topics.SERIALIZED_KEY, "A topic's match or key"),
        (per_key.SERIALIZED_KEY, "webhook_runs"),
        (commit_status.SERIALIZED_KEY, "webhook_status"),
    ):
        if key in data and not is_migrated(session=session):
            raise ValueError(f"{what} cannot work yet. {NOT_MIGRATED}")
    for feature, is_used in ((TOPICS, names), (CANCEL_ON, conditions.SERIALIZED_KEY in data)):
        if is_used and (misfits := problems(feature)):
            raise ValueError("\n".join(misfits))

    @functools.cache
    def webhook(name: str) -> Webhook | None:
        return _recent_webhook(name) if is_known(name, session=session) else None

    filters, cancel_on = filters_of(dag), cancel_on_of(dag)
    ways = [*filters, *map(topics.TopicFilter.plain, set(names) - {way.topic for way in filters})]
    found = {mistake for way in ways for mistake in validation.on_topic(way, webhook(way.webhook))}
    # An asset that is no topic can be routed from any webhook, so then we cannot tell what starts the Dag.
    starts = ways if len(names) == len(assets) else []
    for condition in cancel_on.conditions if cancel_on else ():
        found.update(validation.on_condition(condition, webhook(condition.webhook), starts))
    for task_id, gate in gates.declared_in(data):
        found.update(validation.on_gate(gate, webhook, f"The gate {task_id!r}"))
    if has_teams():
        for name in _webhooks_named(dag, names):
            its_topics = [topic for topic in names if topic.partition("/")[0] == name]
            found.update(validation.on_audience(webhook(name), team, its_topics))
    messages = sorted(mistake.message for mistake in found)
    if webhook_status_of(dag):
        messages += status_warnings(
            names, gates.declared_in(data), webhook, has_other_assets=len(assets) > len(names)
        )
    if runs := webhook_runs_of(dag):
        uris = {asset["name"]: asset["uri"] for asset in assets if asset.keys() >= {"name", "uri"}}
        webhooks = {name: _recent_webhook(name) for name in known_names(session=session)}
        idle = why_idle(runs.schedule, uris, names, filters, webhooks, team)
        ways = ways_of(runs, filters, webhooks)
        messages += on_until(runs.per_key.marker, ways, webhooks)
        if runs.per_key.group:
            messages += on_group(dag.dag_id, runs, ways, webhooks, parsed=parsed(), session=session)
        return [*messages, idle] if idle else messages
    with contextlib.suppress(Exception):  # Airflow reports a timetable that it cannot load.
        if cancel_on and batches_events(dag.timetable):
            messages.append(SHARED_RUNS)
    return messages


def _webhooks_named(dag: LazyDeserializedDAG, topic_names: Collection[str]) -> set[str]:
    data, cancel_on = dag.data["dag"], cancel_on_of(dag)
    return {
        *(topic.partition("/")[0] for topic in topic_names),
        *(condition.webhook for condition in (cancel_on.conditions if cancel_on else ())),
        *(condition.webhook for _, gate in gates.declared_in(data) for _, condition in gate.conditions),
        *(wait["webhook"] for wait in data.get(waits.SERIALIZED_KEY, ()) if wait["webhook"]),
    }


def _assets(part: object) -> Iterator[dict[str, Any]]:
    """Find the assets in a serialized timetable. Loading the timetable could run its author's code."""
    if isinstance(part, dict) and part.get("__type") in ("asset", "asset_ref", "asset_alias"):
        yield part
    elif isinstance(part, dict | list):
        for inner in part.values() if isinstance(part, dict) else part:
            yield from _assets(inner)


def _add_warning(warnings: set[DagWarning], dag_id: str, messages: list[str]) -> None:
    """Add our messages as one warning. A Dag has only one of each type, so Airflow's text is merged in."""
    ours = DagWarning(dag_id, WARNING_TYPE, "")
    theirs = [warning.message for warning in warnings if warning == ours]
    ours.message = "\n".join([*messages, *theirs])
    warnings.discard(ours)
    warnings.add(ours)
