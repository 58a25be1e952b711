"""Keys and JWTs for logging in to NATS."""

import base64
import binascii
import hashlib
import json
import os
import time

import nkeys


class Identity:
    """An operator, account or user of NATS's decentralised authentication."""

    def __init__(self, prefix):
        raw = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
        checksum = binascii.crc_hqx(raw, 0).to_bytes(2, "little")
        self.seed = base64.b32encode(raw + checksum).rstrip(b"=")
        self.pair = nkeys.from_seed(self.seed)
        self.key = self.pair.public_key.decode()

    def issue(self, subject, kind, **claims):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {
            "jti": hashlib.sha256(self.seed + subject.seed).hexdigest(),
            "iat": int(time.time()),
            "iss": self.key,
            "sub": subject.key,
            "nats": {"type": kind, "version": 2, **claims},
        }
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(self.pair.sign(signed))).decode()
