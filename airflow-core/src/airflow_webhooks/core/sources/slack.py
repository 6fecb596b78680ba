"""Slack's Events API, interactivity and slash commands."""

from __future__ import annotations

from airflow_webhooks.core.sources.base import Field, Handshake, Source
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, key_from, kind, text_at, texts_at, time_at
from airflow_webhooks.core.sources.known import BOOLEANS, Known
from airflow_webhooks.core.sources.payloads import Payload
from airflow_webhooks.core.sources.request import Request
from airflow_webhooks.core.sources.signatures import (
    hmac_sha256,
    require_fresh,
    require_match,
    required_header,
    timestamp_now,
)

_CHANNEL = ("event.channel", "event.channel.id", "event.item.channel", "event.channel_id")
_CHANNEL_OF_INTERACTION = ("channel.id", "container.channel_id", "channel_id")
# The thread's first message if there is a thread, else the message itself. An edit has it one level down.
_THREAD = (
    *("event.thread_ts", "event.message.thread_ts", "event.message.ts"),
    *("event.previous_message.thread_ts", "event.deleted_ts", "event.item.ts", "event.ts"),
    *("container.thread_ts", "message.thread_ts", "container.message_ts", "message.ts", "message_ts"),
)
_ABOUT_NO_MESSAGE = ("slash_command", "shortcut", "view_submission", "view_closed")


class _Signature:
    def _signature(self, request: Request, secret: str, timestamp: str) -> str:
        return "v0=" + hmac_sha256(secret, [f"v0:{timestamp}:", request.body]).hex()

    def verify(self, request: Request, secret: str) -> None:
        offered = required_header(request, "X-Slack-Signature")
        timestamp = required_header(request, "X-Slack-Request-Timestamp")
        require_match(self._signature(request, secret, timestamp), [offered])
        require_fresh(timestamp)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        now = timestamp_now()
        return {"X-Slack-Request-Timestamp": now, "X-Slack-Signature": self._signature(request, secret, now)}


class Slack(Source):
    signature = _Signature()
    event_at = Field("event.type", "type")
    delivery_id_at = Field("event_id")
    attribute_names = frozenset(
        {"team", "channel", "user", "bot", "action", "value", "callback_id", "command", "reaction", "subtype"}
    )
    known = Known(values={"bot": BOOLEANS})
    secret_fields = (
        *("token", "response_url", "response_urls.*.response_url", "trigger_id", "bot_access_token"),
        *("event.bot_access_token", "interactivity.interactor.secret", "interactivity.interactivity_pointer"),
    )
    summary_fields = (
        *("type", "event_id", "team_id", "team.id", "channel.id", "user.id", "container", "actions"),
        *("callback_id", "view.callback_id", "view.state", "command", "text", "channel_id", "user_id"),
        *(f"event.{name}" for name in ("type", "subtype", "channel", "user", "text", "ts", "thread_ts")),
        *("event.reaction", "event.item"),
    )
    takes_flat_forms = True
    success_status = 200
    events_answered_empty = frozenset({"slash_command", "view_submission"})

    def handshake(self, payload: Payload) -> Handshake | None:
        if payload.get("type") == "url_verification":
            return Handshake({"challenge": text_at(payload, "challenge")})
        return Handshake({}) if text_at(payload, "ssl_check") == "1" else None

    def event(self, request: Request, payload: Payload) -> str:
        return "slash_command" if "command" in payload else super().event(request, payload)

    def repeat_marks(self, request: Request) -> tuple[str, ...]:
        # With the body, this is all that the signature covers.
        return (required_header(request, "X-Slack-Request-Timestamp"),)

    def can_have_key(self, event: str | None) -> bool:
        return event not in _ABOUT_NO_MESSAGE

    def describe(self, event: str, payload: Payload) -> Description:
        channel, thread = text_at(payload, *_CHANNEL, *_CHANNEL_OF_INTERACTION), text_at(payload, *_THREAD)
        held = attributes(
            team=text_at(payload, "team_id", "team.id"),
            channel=channel,
            user=text_at(payload, "event.user", "event.user.id", "event.message.user", "user.id", "user_id"),
            bot=bool(text_at(payload, "event.bot_id", "event.message.bot_id")),
            action=texts_at(payload, "actions.*.action_id") or texts_at(payload, "actions.*.name"),
            value=texts_at(payload, "actions.*.value")
            or texts_at(payload, "actions.*.selected_option.value"),
            callback_id=text_at(payload, "callback_id", "view.callback_id"),
            command=text_at(payload, "command"),
            reaction=text_at(payload, "event.reaction"),
            subtype=text_at(payload, "event.subtype"),
        )
        details = texts_at(held, "action") or [
            text_at(held, "callback_id", "command", "reaction", "subtype") or ""
        ]
        if event == "slash_command":
            details = list(dict.fromkeys([details[0].removeprefix("/"), *details]))
        return Description(
            event=event,
            attributes=held,
            path=channel,
            kinds=tuple(kind(event, detail) for detail in details),
            correlation_key=key_from(channel and thread and f"{channel}:{thread}"),
            occurred_at=time_at(payload, "event.event_ts", "actions.0.action_ts", "action_ts"),
            has_exact_time=True,
        )
