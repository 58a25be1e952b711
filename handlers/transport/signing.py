"""The token that lets a receiver name its caller: a JWT, signed with that receiver's own key."""

import hashlib
import hmac
import time
from base64 import urlsafe_b64encode
from json.encoder import encode_basestring_ascii as quoted

from handlers.transport.message import Message

LIFETIME = 60


def _encode(data: bytes) -> bytes:
    return urlsafe_b64encode(data).rstrip(b"=")


_HEADER = _encode(b'{"alg":"HS256","typ":"JWT"}')


class Signer:
    """Signs requests from one service to one receiver."""

    def __init__(self, service: str, receiver: str, key: str) -> None:
        self.parties = f'"iss":{quoted(service)},"sub":{quoted(service)},"aud":{quoted(receiver)}'
        self.keyed = hmac.new(key.encode(errors="surrogateescape"), digestmod="sha256")

    def sign(self, message: Message) -> None:
        now = int(time.time())
        claims = (
            f'{{{self.parties},"jti":{quoted(message.headers["Nats-Msg-Id"])},'
            f'"iat":{now},"exp":{now + LIFETIME},"nats_subject":{quoted(message.subject)},'
            f'"body_sha256":"{hashlib.sha256(message.body).hexdigest()}"}}'
        )
        signed = b"%s.%s" % (_HEADER, _encode(claims.encode()))
        mac = self.keyed.copy()
        mac.update(signed)
        token = b"%s.%s" % (signed, _encode(mac.digest()))
        message.add_header("Authorization", f"Bearer {token.decode()}")
