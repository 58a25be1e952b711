"""The way out for requests. Each gets a JWT, signed with its receiver's own key."""

import hashlib
import hmac
import time
from base64 import urlsafe_b64encode
from json.encoder import encode_basestring_ascii as quoted

from handlers import Context
from handlers.framework.firing import ClaimedFiring
from handlers.transport.batch_writer import BatchWriter
from handlers.transport.bridge import Bridge
from handlers.transport.message import Message
from sql.session import Session
from sql.store.messages import receiver_keys

LIFETIME = 60
# JWT libraries refuse a token from their future, so allow for a receiver's clock that is behind.
_BACKDATED_BY = 30


def base64url(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")


_HEADER = base64url(b'{"alg":"HS256","typ":"JWT"}')


class SigningSender(BatchWriter[Message]):
    """Signs each message for its `receiver`, and passes it on to the bridge."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, "keys")
        self._service = context.settings.service_name
        self._bridge = context.shared(Bridge)

    def accepting(self) -> bool:
        return super().accepting() and self._bridge.accepting()

    def send(self, batch: dict[ClaimedFiring, Message]) -> None:
        if not self._bridge.fail_if_down(batch):  # no key is made for what cannot be sent
            super().send(batch)

    def write(self, session: Session, batch: dict[ClaimedFiring, Message]) -> None:
        """Keys are read for each batch, so that a replaced one is used from the next request on."""
        keys = receiver_keys(session, {message.receiver for message in batch.values()})
        signers = {name: _Signer(self._service, name, key) for name, key in keys.items()}
        for message in batch.values():
            signers[message.receiver].sign(message)
        self._bridge.send(batch)


class _Signer:
    """Signs requests from one service to one receiver."""

    def __init__(self, service: str, receiver: str, key: str) -> None:
        self._parties = f'"iss":{quoted(service)},"sub":{quoted(service)},"aud":{quoted(receiver)}'
        self._keyed = hmac.new(key.encode(errors="surrogateescape"), digestmod="sha256")

    def sign(self, message: Message) -> None:
        """The headers that it reads are ones that no payload may set."""
        now, headers = int(time.time()), message.headers
        tenant = ""
        if "Scheduler-Tenant" in headers:
            tenant = f'"tenant":{quoted(headers["Scheduler-Tenant"])},'
        claims = (
            f'{{{self._parties},"jti":{quoted(headers["Nats-Msg-Id"])},'
            f'"job":{quoted(headers["Scheduler-Job"])},{tenant}'
            f'"iat":{now - _BACKDATED_BY},"exp":{now + LIFETIME},'
            f'"nats_subject":{quoted(message.subject)},'
            f'"body_sha256":"{hashlib.sha256(message.body).hexdigest()}"}}'
        )
        signed = b"%s.%s" % (_HEADER, base64url(claims.encode()))
        mac = self._keyed.copy()
        mac.update(signed)
        token = b"%s.%s" % (signed, base64url(mac.digest()))
        message.add_header("Authorization", f"Bearer {token.decode()}")
