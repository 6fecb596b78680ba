"""Google Cloud Pub/Sub's push subscriptions, and Cloud Storage's notifications in them."""

from __future__ import annotations

import base64
import json
from dataclasses import dataclass

import jwt

from airflow_webhooks.core.sources import fetching, object_stores
from airflow_webhooks.core.sources.base import Field, Fields, Name, Options, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, pairs_at, text_at, time_at, value_at
from airflow_webhooks.core.sources.known import BOOLEANS, Known, words
from airflow_webhooks.core.sources.payloads import Payload, parse_inner
from airflow_webhooks.core.sources.request import MalformedError, NotVerifiedError, Request
from airflow_webhooks.core.sources.signatures import TOLERANCE_SECONDS

MESSAGE = "message"
KEYS_URL = "https://www.googleapis.com/oauth2/v3/certs"
KEYS_SECONDS = 3600
NEW_KEY_SECONDS = 60
"""A token with an unknown key makes us fetch Google's keys again, at most this often."""

_ISSUERS = ["https://accounts.google.com", "accounts.google.com"]
# In the order in which they can happen to one generation of an object.
_OF_STORAGE = words("OBJECT_FINALIZE OBJECT_METADATA_UPDATE OBJECT_ARCHIVE OBJECT_DELETE")
# Cloud Storage can tell of one change twice, in two messages.
_CHANGE_ID = Fields(
    *(
        f"message.attributes.{name}"
        for name in words("bucketId objectId objectGeneration eventType eventTime")
    )
)


def _keys_by_id(document: bytes) -> dict[str | None, jwt.PyJWK]:
    try:
        return {key.key_id: key for key in jwt.PyJWKSet(value_at(json.loads(document), "keys")).keys}
    except jwt.PyJWTError:
        raise ValueError from None


keys = fetching.KeyCache(_keys_by_id)


class PubSubOptions(Options):
    service_account: Name
    audience: Name


@dataclass(frozen=True)
class _Token:
    """
    Google signs tokens for any customer and audience, so only the service account identifies the sender.
    """

    options: PubSubOptions

    def verify(self, request: Request, secret: str) -> None:
        scheme, _, token = (request.header("Authorization") or "").partition(" ")
        if scheme.lower() != "bearer":
            raise NotVerifiedError("There is no bearer token. Enable authentication on the subscription.")
        try:
            claims = jwt.decode(
                token,
                _key(jwt.get_unverified_header(token).get("kid")).key,
                ["RS256"],
                audience=self.options.audience,
                issuer=_ISSUERS,
                leeway=TOLERANCE_SECONDS,
                options={"require": ["exp", "iat"]},
            )
        except jwt.InvalidAudienceError:
            raise NotVerifiedError("The token's audience is not the connection's.") from None
        except (jwt.PyJWTError, ValueError, RecursionError) as error:
            raise NotVerifiedError(
                f"The token is not a valid one of Google's: {type(error).__name__}."
            ) from None
        is_ours = (text_at(claims, "email") or "").lower() == self.options.service_account.lower()
        if not is_ours or claims.get("email_verified") is not True:
            raise NotVerifiedError("The token is not that of the connection's service_account.")

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {}


def _key(key_id: str | None) -> jwt.PyJWK:
    for max_age in (KEYS_SECONDS, NEW_KEY_SECONDS):
        if key := keys.get(KEYS_URL, max_age).get(key_id):
            return key
    raise NotVerifiedError("The token's key is not one of Google's.")


class PubSub(Source):
    options_model = PubSubOptions
    signed_by = "Google"
    event_at = Field("message.attributes.eventType")
    # A message's id is unique only within its topic.
    delivery_id_at = Fields("message.messageId", optional=("subscription",))
    attribute_names = object_stores.ATTRIBUTES | {"subscription", "attributes", "version", "overwritten"}
    known = Known(
        values={"overwritten": BOOLEANS, **object_stores.VALUES},
        events={event: {} for event in (MESSAGE, *_OF_STORAGE)},
        kinds=dict.fromkeys((MESSAGE, *_OF_STORAGE), ()),
        path_lengths=object_stores.PATH_LENGTHS,
    )
    summary_fields = ("subscription", "message.messageId", "message.publishTime", "message.attributes")

    def __init__(self, options: PubSubOptions) -> None:
        super().__init__(options)
        self.signature = _Token(options)

    def unpack(self, request: Request) -> list[Payload]:
        envelope = self.parse(request)
        if not text_at(envelope, "message.messageId"):
            raise MalformedError("The body has no message.messageId. Turn off the subscription's unwrapping.")
        try:
            data = base64.b64decode(text_at(envelope, "message.data") or "")
        except ValueError:
            raise MalformedError("The field message.data is not base64.") from None
        return [envelope | {"data": parse_inner(data)}]

    def event(self, request: Request, payload: Payload) -> str:
        is_of_storage = all(
            text_at(payload, f"message.attributes.{name}") for name in ("bucketId", "objectId")
        )
        return (is_of_storage and self.event_at.read(request, payload)) or MESSAGE

    def delivery_id(self, request: Request, payload: Payload) -> str | None:
        return _CHANGE_ID.read(request, payload) or super().delivery_id(request, payload)

    def can_have_key(self, event: str | None) -> bool:
        return event != MESSAGE

    def describe(self, event: str, payload: Payload) -> Description:
        subscription = (text_at(payload, "subscription") or "").rpartition("/")[2] or None
        if event == MESSAGE:
            return Description(
                event=event,
                attributes=attributes(
                    subscription=subscription, attributes=pairs_at(payload, "message.attributes")
                ),
                path=subscription or "*",
                kinds=((event,),),
                occurred_at=time_at(payload, "message.publishTime"),
                has_exact_time=True,
            )
        about = value_at(payload, "message.attributes")
        generation = text_at(about, "objectGeneration")
        return object_stores.describe_object(
            (event,),
            text_at(about, "bucketId"),
            text_at(about, "objectId"),
            size=text_at(payload, "data.size"),
            occurred_at=time_at(payload, "message.attributes.eventTime", "message.publishTime"),
            sequence=_sequence(event, generation),
            subscription=subscription,
            version=generation,
            overwritten=bool(text_at(about, "overwrittenByGeneration")),
        )


def _sequence(event: str, generation: str | None) -> int | None:
    """
    Order events by generation. An overwrite deletes the old one, which must not cancel the new one's run.
    """
    if event not in _OF_STORAGE or not (generation and generation.isdecimal() and len(generation) <= 20):
        return None
    return int(generation) * len(_OF_STORAGE) + _OF_STORAGE.index(event)
