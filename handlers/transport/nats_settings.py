"""The NATS_* settings, as arguments for nats-py's connect().

No error quotes a value: even where a file's name is wanted, it may be the secret itself.
"""

import base64
import binascii
import importlib
import re
import ssl
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from handlers.framework.settings import read_switch
from jobs.errors import BadInput

DEFAULT_INBOX_PREFIX = "_INBOX"

_DEFAULT_PORT = 4222
_ADDRESS = re.compile(r"([\w.-]+|\[[\w:.%]+\]):\d+")
_USER_SEED = re.compile(rb"^[ \t]*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_CHECKSUM_BYTES = 2
_LONGEST_LOGIN_FILE = 1024 * 1024
# A token may go with a key, for a server's auth callout.
_CONFLICTS = (
    ("NATS_TOKEN", "NATS_USER"),
    ("NATS_NKEY", "NATS_USER"),
    ("NATS_NKEY", "NATS_CREDS"),
)
# An inbox shares a protocol line, of 4,096 bytes at most, with the longest subject.
_LONGEST_INBOX_PREFIX = 256
_INBOX_PREFIX = re.compile(r"[^.*> ]+(\.[^.*> ]+)*")
_SERVERS_OWN_PREFIXES = ("$", "_R_.", "_GR_.")


@dataclass(frozen=True, slots=True)
class Server:
    scheme: str
    address: str  # HOST:PORT
    options: dict[str, Any] = field(repr=False)  # the login, and what TLS checks

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.address}"

    def asks_for_tls(self) -> bool:
        return self.scheme == "tls" or "tls" in self.options or self.starts_with_tls()

    def starts_with_tls(self) -> bool:
        """Whether the handshake comes before the server's greeting."""
        return "tls_handshake_first" in self.options

    def peers(self, addresses: list[str], *, encrypted: bool) -> list["Server"]:
        """The servers that this one names.

        Anyone on the way can forge a greeting. So a peer gets the login only over TLS, if this
        server did, and only with a certificate for the host that NATS_URL has.
        """
        options = {"tls_hostname": urlsplit(self.url).hostname, **self.options}
        scheme = "tls" if encrypted else "nats"
        return [Server(scheme, each, options) for each in addresses if _ADDRESS.fullmatch(each)]


def servers(env: Mapping[str, str]) -> list[Server]:
    """Those of NATS_URL."""
    urls = [url.strip() for url in env.get("NATS_URL", "").split(",") if url.strip()]
    shared = _login(env) | _tls(env) | _tls_first(env) if urls else {}
    return [_server(url, shared, env) for url in urls]


def inbox_prefix(env: Mapping[str, str]) -> str:
    """The first words of each address at which the daemon takes replies."""
    setting = "NATS_INBOX_PREFIX"
    prefix = env.get(setting, "").strip() or DEFAULT_INBOX_PREFIX
    if not _INBOX_PREFIX.fullmatch(prefix) or not prefix.isprintable():
        raise BadInput(
            "join words with single dots, without spaces, wildcards or a last dot, "
            "as in _INBOX_scheduler",
            field=setting,
        )
    if len(prefix.encode()) > _LONGEST_INBOX_PREFIX:
        raise BadInput(f"may have {_LONGEST_INBOX_PREFIX} bytes at most", field=setting)
    if f"{prefix}.".startswith(_SERVERS_OWN_PREFIXES):
        raise BadInput("NATS keeps $..., _R_ and _GR_ for itself", field=setting)
    return prefix


def _server(url: str, shared: dict[str, Any], env: Mapping[str, str]) -> Server:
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
    for setting in ("NATS_TOKEN", "NATS_NKEY"):
        if login and env.get(setting):
            raise BadInput("NATS_URL holds a login too", "keep one of them", field=setting)
    return Server(parts.scheme, f"{host}:{port}", shared | login)


def _user(user: str, password: str) -> dict[str, Any]:
    """As in the nats tool, a user with no password is a token."""
    if not user:
        return {}
    if password:
        return {"user": user, "password": password, "token": None}
    return {"user": None, "password": None, "token": user}


def _login(env: Mapping[str, str]) -> dict[str, Any]:
    for setting, other in _CONFLICTS:
        if env.get(setting) and env.get(other):
            raise BadInput(f"{other} is set too", "keep one of them", field=setting)
    if env.get("NATS_PASSWORD") and not env.get("NATS_USER"):
        raise BadInput("set NATS_USER too", field="NATS_PASSWORD")
    login = _user(env.get("NATS_USER", ""), env.get("NATS_PASSWORD", ""))
    if token := env.get("NATS_TOKEN"):
        login["token"] = token
    if path := env.get("NATS_NKEY"):
        login["nkeys_seed_str"] = _user_seed("NATS_NKEY", _read("NATS_NKEY", path))
        _require_nkeys("NATS_NKEY")
    if path := env.get("NATS_CREDS"):
        creds = _read("NATS_CREDS", path)
        # nats-py would look for a missing part for ever.
        if b"BEGIN NATS USER JWT" not in creds or b"BEGIN USER NKEY SEED" not in creds:
            raise BadInput("the file must hold both a user JWT and its seed", field="NATS_CREDS")
        _user_seed("NATS_CREDS", creds)
        _require_nkeys("NATS_CREDS")
        login["user_credentials"] = path
    return login


def _read(setting: str, path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_LONGEST_LOGIN_FILE)
    except OSError as error:
        problem = f"cannot read the file: {error.strerror}"
        raise BadInput(problem, "give a file's name, not its contents", field=setting) from None


def _user_seed(setting: str, contents: bytes) -> str:
    """As in the nats tool, other lines may surround it. nkeys would not notice a wrong letter."""
    found = _USER_SEED.search(contents)
    if not found:
        raise BadInput(
            "the file holds no user's seed: a line of 58 characters that starts with SU",
            field=setting,
        )
    raw = base64.b32decode(found[1] + b"======")
    key, checksum = raw[:-_CHECKSUM_BYTES], raw[-_CHECKSUM_BYTES:]
    if binascii.crc_hqx(key, 0) != int.from_bytes(checksum, "little"):
        raise BadInput("the seed in the file is damaged: its checksum is wrong", field=setting)
    return found[1].decode()


def _require_nkeys(setting: str) -> None:
    try:
        importlib.import_module("nkeys")
    except ImportError as error:
        raise BadInput(
            f"needs the nkeys package ({error})",
            f"install it for {sys.executable}: neither the single file nor a plain install has it",
            field=setting,
        ) from None


def _tls_first(env: Mapping[str, str]) -> dict[str, Any]:
    return {"tls_handshake_first": True} if read_switch(env, "NATS_TLS_FIRST") else {}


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
