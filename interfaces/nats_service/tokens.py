"""Who sent a request: the JWT that it carries, signed with its tenant's key."""

import hashlib
import hmac
import json
from base64 import urlsafe_b64decode
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from handlers.transport.micro import Request
from handlers.transport.nats_client import read_headers
from handlers.transport.signing import base64url
from jobs.errors import Explained
from jobs.tenants import is_tenant_name
from sql.store.service import Caller, TenantKey

LONGEST_LIFE = 300
_LARGEST_HEAD = 16 << 10
_LONGEST_USER = 200


class Untrusted(Explained):
    """The request proves nothing about its sender."""


def wrong_key() -> Untrusted:
    """It reveals no tenant."""
    return Untrusted(
        "the token is not signed with the key of the tenant that its 'sub' names",
        "`scheduler tenant key NAME` prints the key",
    )


class Token(NamedTuple):
    """Nothing in it is to be believed until it is verified."""

    tenant: str
    signed: bytes
    signature: bytes
    claims: dict[str, Any]


def claimed_tenant(head: bytes) -> str:
    """Good only for taking turns. Empty if the headers name none."""
    try:
        return read_token(head).tenant
    except Untrusted:
        return ""


@lru_cache(maxsize=256)  # it is read as the request comes, and again in its turn
def read_token(head: bytes) -> Token:
    if len(head) > _LARGEST_HEAD:
        raise Untrusted(f"a request's headers may have {_LARGEST_HEAD >> 10} KiB")
    scheme, _, token = read_headers(head).get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Untrusted("no token", "send the header Authorization: Bearer JWT")
    signed, _, signature = token.strip().encode().rpartition(b".")
    header, _, body = signed.partition(b".")
    if _json_object(header).get("alg") != "HS256":
        raise Untrusted("the token must be signed with HS256")
    claims = _json_object(body)
    if not is_tenant_name(claims.get("sub")):
        raise wrong_key()
    return Token(claims["sub"], signed, signature, claims)


def _json_object(part: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(urlsafe_b64decode(part + b"==")), dict):
            return value
    raise Untrusted("the token is no JWT")


def verify(
    token: Token, request: Request, keys: Mapping[str, TenantKey], audience: str, now: float
) -> Caller:
    tenant = keys.get(token.tenant)
    # The same work for a tenant that does not exist.
    key = tenant.key.encode() if tenant else b""
    expected = base64url(hmac.digest(key, token.signed, "sha256"))
    if not hmac.compare_digest(expected, token.signature) or not tenant:
        raise wrong_key()

    claims = token.claims
    audiences = claims.get("aud")
    if audience not in (audiences if isinstance(audiences, list) else [audiences]):
        raise Untrusted(f"must be {audience!r}", field="aud")
    expires, not_before = claims.get("exp"), claims.get("nbf", now)
    if not isinstance(expires, int | float) or not expires <= now + LONGEST_LIFE:
        raise Untrusted(f"must be a time at most {LONGEST_LIFE} s ahead", field="exp")
    if expires <= now:
        raise Untrusted("the token has expired", field="exp")
    if not isinstance(not_before, int | float) or not not_before <= now:
        raise Untrusted("the token is not valid yet", field="nbf")
    if claims.get("nats_subject") != request.subject:
        raise Untrusted("must be the request's subject", field="nats_subject")
    if claims.get("body_sha256") != hashlib.sha256(request.body).hexdigest():
        raise Untrusted("must be the SHA-256 of the request's body, in hex", field="body_sha256")
    jti, user = claims.get("jti"), claims.get("user")
    if not jti or not isinstance(jti, str):
        raise Untrusted("must be text that no other request has", field="jti")
    if user is not None and not _is_user(user):
        raise Untrusted(f"must be 1 to {_LONGEST_USER} printable characters", field="user")
    return Caller(
        tenant=tenant.name,
        tenant_id=tenant.id,
        by_whom=f"tenant {tenant.name}" + (f", user {user}" if user else ""),
        jti_sha256=hashlib.sha256(jti.encode(errors="surrogatepass")).hexdigest(),
        expires=expires,
    )


def _is_user(user: object) -> bool:
    return isinstance(user, str) and 0 < len(user) <= _LONGEST_USER and user.isprintable()
