"""A replay goes by the audience that a webhook has today, as a redelivery would."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from airflow_webhooks.core.connections.validation import readable_webhook
from airflow_webhooks.core.db.teams import has_teams, hears, team_of

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from airflow_webhooks.core.db.teams import Hearers
    from airflow_webhooks.core.sources.description import Description


class Hearing:
    """Tells which stored deliveries one Dag would hear now."""

    def __init__(self, dag_id: str, *, session: Session) -> None:
        self.team = team_of(dag_id, session=session)
        self._webhook = functools.cache(readable_webhook)

    def hears(self, name: str, about: Description, heard_by: Hearers) -> bool:
        """``heard_by`` is from the record, and counts if the webhook's connection cannot be read."""
        webhook = self._webhook(name) if has_teams() else None
        return hears(self.team, webhook.audience.hearers(about) if webhook else heard_by)
