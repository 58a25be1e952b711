"""A service that the scheduler calls: it verifies each request's token and prints who called.

    (umask 077; scheduler receiver-key reporting > reporting.key)
    NATS_URL=nats://localhost python receiver.py reporting.key

The key file is read for each request and may hold several keys, one to a line, so a key can be
replaced without a restart. It needs only nats-py.
"""

import asyncio
import base64
import hashlib
import hmac
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import nats

RECEIVER = "reporting"
SUBJECT = "reporting.v1.trigger"
REPORTS = ["daily_risk"]


class Refused(Exception):
    pass


def signature(key, text):
    digest = hmac.digest(key, text.encode(), "sha256")
    return base64.urlsafe_b64encode(digest).rstrip(b"=")


def verify(message, keys, receiver=RECEIVER):
    """The token's claims, if it was made for this receiver and for this very message."""
    token = (message.headers or {}).get("Authorization", "").removeprefix("Bearer ")
    signed, _, given = token.rpartition(".")
    # Always HS256, whatever the token's header says, and before anything in it is read.
    if not any(hmac.compare_digest(signature(key, signed), given.encode()) for key in keys):
        raise Refused("no token, or a wrong signature")
    claims = json.loads(base64.urlsafe_b64decode(signed.partition(".")[2] + "=="))
    if claims["aud"] != receiver:
        raise Refused("the token is for another receiver")
    if claims["exp"] <= time.time():
        raise Refused("the token has expired")
    if claims["nats_subject"] != message.subject:
        raise Refused("the token is for another subject")
    if claims["body_sha256"] != hashlib.sha256(message.data).hexdigest():
        raise Refused("the token is for another body")
    return claims


def accept(caller, body):
    """Acknowledge at once, and do long work afterwards: the scheduler waits 5 s by default."""
    try:
        report = json.loads(body)["report_definition_id"]
    except (ValueError, LookupError, TypeError):
        raise Refused("the body must be JSON with a report_definition_id") from None
    if report not in REPORTS:
        raise Refused(f"no report definition {report!r}")
    print(f"receiver: {caller!r} asked for report {report!r}: accepted", flush=True)
    return {"accepted": report}


async def serve(key_file):
    async def on_request(message):
        caller = None
        try:
            keys = filter(None, key_file.read_bytes().splitlines())
            claims = verify(message, keys)
            # A tenant's job speaks for that tenant alone, not for the scheduler.
            caller = f"tenant {claims['tenant']}" if "tenant" in claims else claims["sub"]
            reply = accept(caller, message.data)
        except Refused as reason:
            who = repr(caller) if caller else "a stranger"
            print(f"receiver: refused {who}: {reason}", flush=True)
            reply = {"error": str(reason)}
        if message.reply:
            await client.publish(message.reply, json.dumps(reply).encode())

    async def on_error(error):
        print(f"receiver: {error}", file=sys.stderr)

    servers = os.environ["NATS_URL"].split(",")
    client = await nats.connect(servers, max_reconnect_attempts=-1, error_cb=on_error)
    # In a queue group, one of several copies gets each request.
    await client.subscribe(SUBJECT, queue=RECEIVER, cb=on_request)
    await client.flush()
    await client.flush()  # the first may overtake the subscription
    print(f"receiver: listening on {SUBJECT}", flush=True)
    try:
        await asyncio.Event().wait()
    finally:
        await client.close()


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isfile(sys.argv[1]) or not os.environ.get("NATS_URL"):
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(Path(sys.argv[1])))
