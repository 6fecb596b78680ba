"""What ``check`` says of a webhook's recovery."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from airflow._shared.timezones import timezone

from airflow_webhooks.core.connections.hosts import is_local
from airflow_webhooks.core.diagnostics.findings import iso_time
from airflow_webhooks.core.recovery.missed import MissedState
from airflow_webhooks.core.recovery.state import HookRecovery, read_recovery
from airflow_webhooks.core.settings import get_settings

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Results = Iterator[tuple[Literal["problem", "warning", "ok"], str]]

_LATE = timedelta(minutes=10)
_RECENT = timedelta(days=7)


def on_recovery(name: str, *, session: Session) -> Results:
    if recovery := read_recovery(name, session=session):
        if recovery.problem:
            yield "problem", recovery.problem
        for hook in recovery.hooks:
            yield from _on_hook(name, hook)


def _on_hook(name: str, hook: HookRecovery) -> Results:
    now, what, last = timezone.utcnow(), f"Recovery from {hook.url}", hook.last_recovery_at
    interval = timedelta(seconds=get_settings().recovery_interval)
    if hook.last_error and hook.last_error_at:
        yield "warning", f"{what} stopped at {iso_time(hook.last_error_at)}: {hook.last_error}"
    elif not last:
        yield "ok", f"{what} has not looked yet. Try it with `airflow webhooks recover {name} --dry-run`."
    elif interval and now - last > interval + _LATE:
        yield "warning", f"{what} last ran at {iso_time(last)}. Let the schedulers read the connection."
    else:
        recovered = hook.counts[MissedState.RECOVERED]
        yield "ok", f"{what} last ran at {iso_time(last)}, with {recovered:,} recovered so far."
    lacking = {state: n for state, n in hook.counts.items() if n and state is not MissedState.RECOVERED}
    if lacking:
        counts = ", ".join(f"{count:,} {state.replace('_', ' ')}" for state, count in lacking.items())
        yield "warning", f"{what} has {counts}. `airflow webhooks recover {name} --all --dry-run` lists them."
    if hook.last_disabled_at and now - hook.last_disabled_at < _RECENT:
        disabled = f"GitLab had disabled {hook.url} at {iso_time(hook.last_disabled_at)}."
        yield "warning", f"{disabled} What happened meanwhile cannot be recovered, and has cancelled no run."
    if hook.url.startswith("http:") and not is_local(hook.url):
        yield "warning", f"{what} sends its token without TLS. Start hook_url with https://."
