"""A webhook that is ready to take requests."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_webhooks.core.deliveries.delivery import AssetRoute
from airflow_webhooks.core.settings import StorePayload
from airflow_webhooks.core.sources.base import Field, Header, Source
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request


@dataclass(frozen=True)
class Webhook:
    name: str
    source_type: str
    source: Source
    secrets: tuple[str, ...] = field(repr=False)
    """The current secret, then the previous one during a rotation."""
    max_body_bytes: int
    store_payload: StorePayload
    asset_routes: tuple[AssetRoute, ...] = ()
    ignored_options: tuple[str, ...] = ()
    """Extras of the connection that mean nothing to this source."""

    @property
    def attribute_names(self) -> frozenset[str]:
        """Every name that a ``match`` on this webhook can test."""
        return self.source.attribute_names | {"event"}

    def verify(self, request: Request) -> None:
        """Raise ``NotVerifiedError`` unless a holder of one of the secrets made the request."""
        failures = []
        for secret in self.secrets:
            try:
                return self.source.signature.verify(request, secret)
            except NotVerifiedError as failure:
                failures.append(str(failure))
        raise NotVerifiedError(" ".join(dict.fromkeys(failures)))

    def signed_request(
        self,
        body: bytes,
        *,
        event: str | None = None,
        delivery_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Request:
        """
        Make the request that the sender would make. ``headers`` override what it would send.

        The body stays as it is, except that an event or id goes into it if the sender has them there.
        """
        sent = {"Content-Type": "application/json"}
        if isinstance(self.source.delivery_id_at, Header):
            delivery_id = delivery_id or str(uuid.uuid4())
        elif delivery_id and not self.source.delivery_id_at:
            raise MalformedError(f"The webhook {self.name!r} has no field or header for a delivery id.")
        for place, value in ((self.source.event_at, event), (self.source.delivery_id_at, delivery_id)):
            if value and isinstance(place, Header):
                sent[place.names[0]] = value
            elif value and isinstance(place, Field):
                body = self._with_field(Request({**sent, **(headers or {})}, body), place, value)
        given = Request(headers or {}, body).headers
        signature = self.source.signature.sign(Request(sent | given, body), self.secrets[0])
        return Request(sent | signature | given, body)

    def _with_field(self, request: Request, place: Field, value: str) -> bytes:
        payload = self.source.parse(request)
        if (present := place.read(request, payload)) == value:
            return request.body
        if present and place is self.source.event_at:
            raise MalformedError(
                f"The body names its event, {present!r}, in the {place}. Give no other event."
            )
        *parents, name = place.paths[0].split(".")
        target = payload
        for key in parents:
            if not isinstance(target := target.setdefault(key, {}), dict):
                raise MalformedError(f"The {place} cannot be set, as {key!r} is not an object.")
        target[name] = value
        return json.dumps(payload).encode()
