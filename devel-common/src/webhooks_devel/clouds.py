"""Stand-ins for the keys of Amazon and Google. Nothing here opens a connection."""

from __future__ import annotations

import base64
import functools
import json
import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any

import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from webhooks_devel.github import Json
from webhooks_devel.processes import HOST
from webhooks_devel.senders import AUDIENCE, SERVICE_ACCOUNT

if TYPE_CHECKING:
    import pytest

SNS = "https://sns.eu-west-1.amazonaws.com/"
CERTIFICATE_URL = f"{SNS}SimpleNotificationService-0123abcd.pem"


_keys: dict[str, rsa.RSAPrivateKey] = {}


def private_key(owner: str = "cloud") -> rsa.RSAPrivateKey:
    if owner not in _keys:
        _keys[owner] = rsa.generate_private_key(65537, 2048)
    return _keys[owner]


def private_pem() -> bytes:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return private_key().private_bytes(*form)


@functools.cache
def certificate() -> bytes:
    """It is also good for a TLS server on the loopback address."""
    name, now, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.now(UTC), timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, private_key().public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), False)
    return builder.sign(private_key(), hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def signed_by_amazon(message: Json, version: str = "1", owner: str = "cloud") -> Json:
    names = {"Message", "MessageId", "Timestamp", "TopicArn", "Type"}
    names |= {"Subject"} if message["Type"] == "Notification" else {"SubscribeURL", "Token"}
    text = "".join(f"{name}\n{message[name]}\n" for name in sorted(names) if message.get(name) is not None)
    algorithm = hashes.SHA1() if version == "1" else hashes.SHA256()
    signature = base64.b64encode(private_key(owner).sign(text.encode(), padding.PKCS1v15(), algorithm))
    added = {"Signature": signature.decode(), "SignatureVersion": version}
    return {"SigningCertURL": CERTIFICATE_URL} | message | added


def google_claims(**changes: Any) -> Json:
    now = int(time.time())
    claims = {"iss": "https://accounts.google.com", "aud": AUDIENCE, "iat": now, "exp": now + 3600}
    return claims | {"email": SERVICE_ACCOUNT, "email_verified": True} | changes


class Clouds:
    """Answers in the place of ``fetching.fetch``, and notes the URLs."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        from airflow_webhooks.core.sources import fetching, pubsub, sns

        self.fetched: list[str] = []
        self.key_id = "k1"
        self.is_down = False
        monkeypatch.setattr(fetching, "fetch", self._fetch)
        monkeypatch.setattr(sns, "certificates", fetching.KeyCache(sns._public_key))
        monkeypatch.setattr(pubsub, "keys", fetching.KeyCache(pubsub._keys_by_id))

    def _fetch(self, url: str) -> bytes:
        from airflow_webhooks.core.sources.request import FetchError

        self.fetched.append(url)
        if self.is_down:
            raise FetchError("It is down.")
        if url.endswith(".pem"):
            return certificate()
        key = jwt.algorithms.RSAAlgorithm.to_jwk(private_key().public_key(), as_dict=True)
        return json.dumps({"keys": [key | {"kid": self.key_id, "alg": "RS256", "use": "sig"}]}).encode()
