"""Prints the summary of each alert that is published on ops.alerts. It needs only nats-py.

scheduler add tell-ops @trouble nats_publish subject=ops.alerts
NATS_URL=nats://localhost python alert_listener.py
"""

import asyncio
import json
import os
import sys
from contextlib import suppress

import nats

SUBJECT = "ops.alerts"


async def on_alert(message):
    for line in filter(None, json.loads(message.data)["text"].splitlines()):
        print(f"ALERT: {line}", flush=True)


async def on_error(error):
    print(f"alert listener: {error}", file=sys.stderr)


async def listen():
    servers = os.environ["NATS_URL"].split(",")
    client = await nats.connect(servers, max_reconnect_attempts=-1, error_cb=on_error)
    await client.subscribe(SUBJECT, cb=on_alert)
    await client.flush()
    await client.flush()  # the first may overtake the subscription
    print(f"alert listener: listening on {SUBJECT}", flush=True)
    try:
        await asyncio.Event().wait()
    finally:
        await client.close()


if __name__ == "__main__":
    if not os.environ.get("NATS_URL"):
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        asyncio.run(listen())
