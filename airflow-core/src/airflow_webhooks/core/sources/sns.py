"""Amazon SNS. Amazon signs for any of its customers, so only the SNS topic identifies the sender."""

from __future__ import annotations

import base64
import functools
import re
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import urlencode

import msgspec
import pydantic
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from airflow_webhooks.core.sources import fetching, s3
from airflow_webhooks.core.sources.base import Field, Handshake, Options, Source, from_list_text
from airflow_webhooks.core.sources.description import Description
from airflow_webhooks.core.sources.fields import attributes, text_at, time_at
from airflow_webhooks.core.sources.payloads import Payload, parse_inner
from airflow_webhooks.core.sources.request import NotVerifiedError, Request

NOTIFICATION = "notification"
MAX_BYTES = 8 * 1024 * 1024
"""Caps what is parsed before it is verified. A message of 1 MiB fits with every character escaped."""
CERTIFICATE_SECONDS = 24 * 3600

_DOMAINS = {
    "aws": "amazonaws.com",
    "aws-us-gov": "amazonaws.com",
    "aws-cn": "amazonaws.com.cn",
    "aws-eusc": "amazonaws.eu",
}
# The region's form is checked strictly, because the region becomes part of a host name. A "region" such as
# "s3-us-west-2" would give a host that anybody can own.
_ARN = re.compile(
    rf"arn:(?P<partition>{'|'.join(_DOMAINS)}):sns:"
    r"(?P<region>(eusc-)?[a-z]{2}(-gov)?-[a-z]+-[0-9]{1,2}):[0-9]{12}:[A-Za-z0-9_-]{1,256}"
)
_CERTIFICATE = re.compile(r"SimpleNotificationService-[A-Za-z0-9]{1,64}\.pem")
_OF_CONFIRMATION = ("Message", "MessageId", "SubscribeURL", "Timestamp", "Token", "TopicArn", "Type")
_SIGNED = {
    "Notification": ("Message", "MessageId", "Subject", "Timestamp", "TopicArn", "Type"),
    "SubscriptionConfirmation": _OF_CONFIRMATION,
    "UnsubscribeConfirmation": _OF_CONFIRMATION,
}
_HASHES: dict[str, type[hashes.SHA1 | hashes.SHA256]] = {"1": hashes.SHA1, "2": hashes.SHA256}


class _Envelope(msgspec.Struct):
    Type: str
    TopicArn: str
    Message: str
    MessageId: str
    Timestamp: str
    Signature: str
    SignatureVersion: str
    SigningCertURL: str
    Subject: str | None = None
    SubscribeURL: str | None = None
    Token: str | None = None


def origin_of(topic_arn: str) -> str:
    if not (arn := _ARN.fullmatch(topic_arn)):
        raise ValueError("each must be a topic's ARN, such as arn:aws:sns:eu-west-1:123456789012:uploads")
    return f"https://sns.{arn['region']}.{_DOMAINS[arn['partition']]}/"


def certificate_url(topic_arn: str, offered: str) -> str:
    """Check the request's certificate URL. The request may choose the file, but the topic fixes the host."""
    origin = origin_of(topic_arn)
    if not offered.startswith(origin) or not _CERTIFICATE.fullmatch(offered, len(origin)):
        raise NotVerifiedError(f"SigningCertURL is not that of a certificate at {origin}.")
    return offered


def _public_key(pem: bytes) -> rsa.RSAPublicKey:
    # The certificate's chain is not checked: we trust it because it came from Amazon's host over TLS.
    if not isinstance(key := x509.load_pem_x509_certificate(pem).public_key(), rsa.RSAPublicKey):
        raise ValueError
    return key


certificates = fetching.KeyCache(_public_key)


@dataclass(frozen=True)
class _Signature:
    topic_arns: tuple[str, ...]

    def verify(self, request: Request, secret: str) -> None:
        envelope = _envelope(request)
        if envelope.TopicArn not in self.topic_arns:
            raise NotVerifiedError("The message's topic is not among the connection's topic_arns.")
        if envelope.Type not in _SIGNED or envelope.SignatureVersion not in _HASHES:
            raise NotVerifiedError("The message's Type or SignatureVersion is not one of SNS's.")
        fields = {
            name: text for name in _SIGNED[envelope.Type] if (text := getattr(envelope, name)) is not None
        }
        # Line breaks separate the signed fields. If a field could hold one, the same signature would fit
        # other messages, with the text cut into fields at other places.
        if any("\n" in text for name, text in fields.items() if name != "Message"):
            raise NotVerifiedError("A field of the message holds a line break.")
        signed = "".join(f"{name}\n{text}\n" for name, text in fields.items()).encode()
        key = certificates.get(
            certificate_url(envelope.TopicArn, envelope.SigningCertURL), CERTIFICATE_SECONDS
        )
        try:
            signature = base64.b64decode(envelope.Signature)
            key.verify(signature, signed, padding.PKCS1v15(), _HASHES[envelope.SignatureVersion]())
        except (ValueError, InvalidSignature):
            raise NotVerifiedError("The signature does not fit Amazon's certificate.") from None

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {}


def _envelope(request: Request) -> _Envelope:
    if request.header("x-amz-sns-rawdelivery") == "true":
        raise NotVerifiedError(
            "A raw message is not signed. Turn off the subscription's raw message delivery."
        )
    if len(request.body) > MAX_BYTES:
        raise NotVerifiedError("The body is larger than any message of SNS.")
    try:
        return msgspec.json.decode(request.body, type=_Envelope)
    except (ValueError, RecursionError):
        raise NotVerifiedError("The body is not a signed message of SNS.") from None


class SnsOptions(Options):
    topic_arns: Annotated[
        tuple[str, ...], pydantic.BeforeValidator(from_list_text), pydantic.Field(min_length=1)
    ]

    @pydantic.field_validator("topic_arns")
    @classmethod
    def _check_arns(cls, arns: tuple[str, ...]) -> tuple[str, ...]:
        for arn in arns:
            origin_of(arn)
        return arns


class Sns(Source):
    options_model = SnsOptions
    signed_by = "Amazon"
    event_at = Field("Type")
    delivery_id_at = Field("MessageId")
    attribute_names = s3.S3.attribute_names | {"topic", "subject"}
    known = replace(
        s3.S3.known, events={**s3.S3.known.events, NOTIFICATION: {}}, kinds={**s3.KINDS, NOTIFICATION: ()}
    )
    summary_fields = ("MessageId", "TopicArn", "Subject", "Timestamp", "Message", *s3.S3.summary_fields)

    def __init__(self, options: SnsOptions) -> None:
        super().__init__(options)
        self.signature = _Signature(options.topic_arns)
        self._s3 = s3.S3(options)

    def unpack(self, request: Request) -> list[Payload] | Handshake:
        envelope = self.parse(request)
        if envelope.get("Type") == "SubscriptionConfirmation":
            return Handshake({}, functools.partial(_confirm, envelope))
        if envelope.get("Type") == "UnsubscribeConfirmation":  # Its URL would subscribe again.
            return Handshake({})
        data = parse_inner((text_at(envelope, "Message") or "").encode())
        if isinstance(events := s3.events_in(data), Handshake):
            return events
        if events:
            return [event | {"TopicArn": envelope.get("TopicArn")} for event in events]
        # Any other field is a secret, or could have been added on the way.
        kept = (*_SIGNED["Notification"], "MessageAttributes")
        return [{name: envelope[name] for name in kept if name in envelope} | {"data": data}]

    def pack(self, payload: Payload) -> Payload:
        if "Type" in payload or not _is_of_s3(payload):
            return payload
        message = msgspec.json.encode(self._s3.pack(payload)).decode()
        return {"Type": "Notification", "TopicArn": payload.get("TopicArn"), "Message": message}

    def event(self, request: Request, payload: Payload) -> str:
        return self._s3.event(request, payload) if _is_of_s3(payload) else NOTIFICATION

    def delivery_id(self, request: Request, payload: Payload) -> str | None:
        return self._s3.delivery_id(request, payload) if _is_of_s3(payload) else text_at(payload, "MessageId")

    def spell_event(self, event: str) -> str:
        return NOTIFICATION if event == "Notification" else self._s3.spell_event(event)

    def can_have_key(self, event: str | None) -> bool:
        return event != NOTIFICATION

    def describe(self, event: str, payload: Payload) -> Description:
        topic = (text_at(payload, "TopicArn") or "").rpartition(":")[2] or None
        if _is_of_s3(payload):
            about = self._s3.describe(event, payload)
            return replace(about, attributes={**about.attributes, **attributes(topic=topic)})
        return Description(
            event=event,
            attributes=attributes(topic=topic, subject=text_at(payload, "Subject")),
            path=topic or "*",
            kinds=((event,),),
            occurred_at=time_at(payload, "Timestamp"),
            has_exact_time=True,
        )


def _is_of_s3(payload: Payload) -> bool:
    return "s3" in payload or "detail" in payload


def _confirm(envelope: Payload) -> None:
    """Confirm a subscription at the host of the verified topic, so that ``SubscribeURL`` is not needed."""
    query = {
        "Action": "ConfirmSubscription",
        "TopicArn": envelope["TopicArn"],
        "Token": envelope.get("Token"),
    }
    fetching.fetch(f"{origin_of(envelope['TopicArn'])}?{urlencode(query)}")
