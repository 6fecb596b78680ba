"""What the viewer may be told of the checks and values that a gate has heard of."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from airflow_webhooks.core.rest_api.access import Viewer
from airflow_webhooks.core.sources.reports import CheckReport
from airflow_webhooks.core.waits.counting import AnchoredGate
from airflow_webhooks.core.waits.standing import Count
from airflow_webhooks.core.waits.tallies import Part, Tally, tally
from airflow_webhooks.shared.gates import Role
from airflow_webhooks.shared.paths import is_path


@dataclass(frozen=True)
class Standing:
    tally: Tally
    sees_deliveries: bool
    sees_values: bool
    stopped_by: list[str]
    """The check or the values that met ``fail_on`` or ``skip_on``."""
    unmet: list[str]
    """Those whose newest result does not meet ``until``, such as a red check."""
    under_way: list[str]


def read_standing(anchored: AnchoredGate, counts: Iterable[Count], dag_id: str, viewer: Viewer) -> Standing:
    counts, for_each = list(counts), anchored.gate.for_each
    stand, listed = tally(anchored.gate, counts), for_each.values if for_each else ()
    webhooks = {c.webhook for _, c, _ in anchored} | {a.webhook for _, _, a in anchored if a.webhook}
    sees_deliveries = webhooks.issubset(viewer.webhooks)
    sees_unlisted = sees_deliveries and (
        viewer.sees_asset_events(dag_id) or not (for_each and is_path(for_each.name))
    )

    def names(of: Iterable[Count]) -> list[str]:
        found = {name for count in of for name in _names(count)}
        return sorted(found if sees_unlisted else found.intersection(listed))

    def lacking(part: Part) -> list[str]:
        found = names(count for count in counts if stand.parts[count.id] is part and count.bearing.denies)
        return [name for name in found if (name in stand.lacks if listed else name not in stand.has)]

    return Standing(
        stand,
        sees_deliveries,
        sees_values=not for_each or bool(listed) or sees_unlisted,
        stopped_by=names([stand.last]) if stand.last and stand.end is not Role.UNTIL else [],
        unmet=lacking(Part.WITHDRAWS),
        under_way=lacking(Part.HOLDS),
    )


def _names(count: Count) -> tuple[str, ...]:
    check = count.report(CheckReport)
    return count.values or ((check.name,) if check else ())
