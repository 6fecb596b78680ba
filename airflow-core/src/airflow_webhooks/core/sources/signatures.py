"""The pieces that senders build their signatures from."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from airflow_webhooks.core.sources.request import NotVerifiedError, Request

TOLERANCE_SECONDS = 300

_SEPARATORS = re.compile(r"[,\s]+")
_TIMESTAMP = re.compile(r"[0-9]{1,12}")


def hmac_sha256(key: str | bytes, parts: Iterable[str | bytes]) -> bytes:
    mac = hmac.new(_as_bytes(key), digestmod=hashlib.sha256)
    for part in parts:
        mac.update(_as_bytes(part))
    return mac.digest()


def _as_bytes(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogatepass")


def required_header(request: Request, *names: str) -> str:
    if value := request.header(*names):
        return value
    raise NotVerifiedError(f"The {names[0]} header is missing. Is the secret set at the sender?")


def require_match(expected: str, offered: Iterable[str]) -> None:
    """Compare in constant time."""
    if not any(hmac.compare_digest(_as_bytes(expected), _as_bytes(one)) for one in offered):
        raise NotVerifiedError(
            "The signature or token does not fit the connection's secret. Set the same one at the sender."
        )


def require_fresh(timestamp: str, *, may_be_ahead: bool = False, max_age: int = TOLERANCE_SECONDS) -> None:
    if not _TIMESTAMP.fullmatch(timestamp):
        raise NotVerifiedError("The signed timestamp is not a number of seconds.")
    age = time.time() - int(timestamp)
    limit = max_age if age > 0 else TOLERANCE_SECONDS
    if (age if may_be_ahead else abs(age)) > limit:
        raise NotVerifiedError(f"The signed timestamp is over {limit} s off: a replay, or a wrong clock.")


def timestamp_now() -> str:
    return str(int(time.time()))


def _after_prefix(value: str, header: str, prefix: str) -> str:
    if not value.lower().startswith(prefix.lower()):
        raise NotVerifiedError(f"The {header} header does not start with {prefix!r}.")
    return value[len(prefix) :].strip()


@dataclass(frozen=True)
class BodySignature:
    """A header that holds the HMAC-SHA256 of the body, or several while the sender changes its secret."""

    header: str
    prefix: str = ""
    encoding: Literal["hex", "base64"] = "hex"

    def _digest(self, body: bytes, secret: str) -> str:
        digest = hmac_sha256(secret, [body])
        return digest.hex() if self.encoding == "hex" else base64.b64encode(digest).decode()

    def verify(self, request: Request, secret: str) -> None:
        value = required_header(request, self.header)
        if self.prefix:
            offered = re.findall(rf"(?:^|[,\s])(?i:{re.escape(self.prefix.lstrip())})\s*+([^,\s]+)", value)
        else:
            offered = _SEPARATORS.split(value)
        if not offered:
            raise NotVerifiedError(f"The {self.header} header does not start with {self.prefix!r}.")
        require_match(
            self._digest(request.body, secret), map(str.lower, offered) if self.encoding == "hex" else offered
        )

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {self.header: self.prefix + self._digest(request.body, secret)}


@dataclass(frozen=True)
class Token:
    """A header that holds the secret itself."""

    header: str
    prefix: str = ""

    def verify(self, request: Request, secret: str) -> None:
        require_match(
            secret, [_after_prefix(required_header(request, self.header), self.header, self.prefix)]
        )

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {self.header: self.prefix + secret}


@dataclass(frozen=True)
class Password:
    """The secret as a bearer token, as the password of any user, or in one of these parameters of the URL."""

    in_url: tuple[str, ...] = ()

    def verify(self, request: Request, secret: str) -> None:
        scheme, _, credentials = (request.header("Authorization") or "").partition(" ")
        offered = request.parameters(*self.in_url) if self.in_url else []
        if scheme.lower() == "bearer":
            offered.append(credentials.strip())
        elif scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                offered.append(base64.b64decode(credentials).decode().partition(":")[2])
        if not offered:
            in_url = f", and the URL no ?{self.in_url[0]}=" if self.in_url else ""
            raise NotVerifiedError(f"The request has no Basic or bearer authentication{in_url}.")
        require_match(secret, offered)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {secret}"}


class StandardSignature:
    """The Standard Webhooks scheme, under its own header names or Svix's."""

    SECRET_PREFIX = "whsec_"
    ID_HEADERS = ("webhook-id", "svix-id")

    def key(self, secret: str) -> bytes:
        encoded = secret.removeprefix(self.SECRET_PREFIX).rstrip("=")
        try:
            key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
        except ValueError:
            key = b""
        if not key:
            raise ValueError("it must be base64 after 'whsec_', as the sender shows it")
        return key

    def is_signing_secret(self, secret: str) -> bool:
        try:
            return secret.startswith(self.SECRET_PREFIX) and bool(self.key(secret))
        except ValueError:
            return False

    def _signature(self, message_id: str, timestamp: str, body: bytes, secret: str) -> str:
        digest = hmac_sha256(self.key(secret), [f"{message_id}.{timestamp}.", body])
        return "v1," + base64.b64encode(digest).decode()

    def verify(self, request: Request, secret: str) -> None:
        offered = required_header(request, "webhook-signature", "svix-signature").split()
        timestamp = required_header(request, "webhook-timestamp", "svix-timestamp")
        message_id = required_header(request, *self.ID_HEADERS)
        require_match(self._signature(message_id, timestamp, request.body, secret), offered)
        require_fresh(timestamp)

    def sign(self, request: Request, secret: str) -> dict[str, str]:
        message_id, timestamp = request.header(*self.ID_HEADERS) or str(uuid.uuid4()), timestamp_now()
        signature = self._signature(message_id, timestamp, request.body, secret)
        return {"webhook-id": message_id, "webhook-timestamp": timestamp, "webhook-signature": signature}
