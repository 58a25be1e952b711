"""The NATS_* settings, as arguments for nats-py's connect()."""

import importlib.util
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from jobs.errors import BadInput

_DEFAULT_PORT = 4222
_ADDRESS = re.compile(r"([\w.-]+|\[[\w:.%]+\]):\d+")


@dataclass(frozen=True, slots=True)
class Server:
    scheme: str
    address: str  # HOST:PORT
    options: dict[str, Any] = field(repr=False)  # the login, and what TLS checks

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}"

    def asks_for_tls(self) -> bool:
        return self.scheme == "tls" or "tls" in self.options

    def peers(self, addresses: list[str], *, encrypted: bool) -> list["Server"]:
        """The servers that this one names.

        Anyone on the way can forge a greeting. So a peer gets the login only over TLS, if this
        server did, and only with a certificate for the host that NATS_URL has.
        """
        options = {"tls_hostname": urlsplit(self.url).hostname, **self.options}
        scheme = "tls" if encrypted else "nats"
        return [Server(scheme, each, options) for each in addresses if _ADDRESS.fullmatch(each)]


def servers(env: Mapping[str, str]) -> list[Server]:
    """Those of NATS_URL. No error quotes a URL: it may hold a password."""
    urls = [url.strip() for url in env.get("NATS_URL", "").split(",") if url.strip()]
    shared = _login(env) | _tls(env) if urls else {}
    return [_server(url, shared) for url in urls]


def _server(url: str, shared: dict[str, Any]) -> Server:
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        port = parts.port or _DEFAULT_PORT
    except ValueError:
        parts = urlsplit("")
    after_host = parts.path + parts.query + parts.fragment
    if parts.scheme not in ("nats", "tls") or not parts.hostname or "@" in after_host:
        raise BadInput(
            "write nats://[USER:PASSWORD@]HOST[:PORT] or tls://..., with commas between "
            "servers and special characters percent-encoded",
            field="NATS_URL",
        )
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    login = _user(unquote(parts.username or ""), unquote(parts.password or ""))
    return Server(parts.scheme, f"{host}:{port}", shared | login)


def _user(user: str, password: str) -> dict[str, Any]:
    """As in the nats tool, a user with no password is a token."""
    if not user:
        return {}
    if password:
        return {"user": user, "password": password, "token": None}
    return {"user": None, "password": None, "token": user}


def _login(env: Mapping[str, str]) -> dict[str, Any]:
    if env.get("NATS_PASSWORD") and not env.get("NATS_USER"):
        raise BadInput("set NATS_USER too", field="NATS_PASSWORD")
    login = _user(env.get("NATS_USER", ""), env.get("NATS_PASSWORD", ""))
    if path := env.get("NATS_CREDS"):
        try:
            creds = Path(path).read_bytes()
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}", field="NATS_CREDS") from None
        # nats-py would look for a missing part for ever.
        if b"BEGIN NATS USER JWT" not in creds or b"BEGIN USER NKEY SEED" not in creds:
            raise BadInput(f"{path} must hold both a user JWT and its seed", field="NATS_CREDS")
        if not importlib.util.find_spec("nkeys"):
            raise BadInput(
                "needs the nkeys package", "install the 'nkeys' extra", field="NATS_CREDS"
            )
        login["user_credentials"] = path
    return login


def _tls(env: Mapping[str, str]) -> dict[str, Any]:
    ca, cert, key = (env.get(f"NATS_{name}") or None for name in ("CA", "CERT", "KEY"))
    if key and not cert:
        raise BadInput("set NATS_CERT too", field="NATS_KEY")
    if not ca and not cert:
        return {}
    setting = "NATS_CA"
    try:
        context = ssl.create_default_context(cafile=ca)
        setting = "NATS_CERT and NATS_KEY"
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise BadInput(f"name readable PEM files: {error}", field=setting) from None
    return {"tls": context}
