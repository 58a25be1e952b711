"""A reporting service that keeps one trigger for each report, and has no login to the database.

    NATS_URL=nats://localhost python reporting.py FOLDER

For each tenant that it serves, FOLDER has TENANT.key from `scheduler tenant key TENANT`, and
TENANT.toml, where its users save their reports:

    [reports]
    daily_sales = { schedule = "0 6 * * *", timezone = "Europe/Berlin" }

FOLDER/receiver.key is from `scheduler receiver-key reports`. Each tenant must be allowed the
subject reports.TENANT.run. Set NATS_INBOX_PREFIX if its NATS user has inboxes of its own.
It needs only nats-py, and receiver.py beside it.
"""

import asyncio
import base64
import hashlib
import json
import os
import sys
import time
import tomllib
import uuid
from contextlib import suppress
from pathlib import Path

import nats
from receiver import Refused, signature, verify

SCHEDULER = os.environ.get("SCHEDULER_SERVICE_NAME") or "scheduler"
RECEIVER = "reports"
TRIGGER = "report."  # how the names of our jobs start; the tenant may have others
TOKEN_SECONDS = 30
REPLY_SECONDS = 5
AT_A_TIME = 32
LOOK_EVERY, RECONCILE_EVERY = 0.5, 60
NOT_TO_BE_RETRIED = ("400", "403")


class Rejected(Exception):
    """The scheduler will say the same again."""


class TryAgain(Exception):
    """It may or may not have been done, so look at what is there first."""


def say(text):
    print(f"reporting: {text}", flush=True)


def encoded(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).rstrip(b"=").decode()


class Tenant:
    def __init__(self, client, file):
        self.client, self.file, self.name = client, file, file.stem
        self.reports = {}
        self.turns = asyncio.Semaphore(AT_A_TIME)

    async def ask(self, endpoint, **request):
        subject, body = f"{SCHEDULER}.v1.{endpoint}", json.dumps(request).encode()
        async with self.turns:
            headers = {"Authorization": f"Bearer {self.token(subject, body)}"}
            try:
                reply = await self.client.request(subject, body, REPLY_SECONDS, headers=headers)
            except nats.errors.Error as error:
                raise TryAgain(error) from None
        if code := (reply.headers or {}).get("Nats-Service-Error-Code"):
            kind = Rejected if code in NOT_TO_BE_RETRIED else TryAgain
            raise kind(json.loads(reply.data)["error"])
        return json.loads(reply.data)

    def token(self, subject, body):
        claims = {
            "sub": self.name,
            "aud": SCHEDULER,
            "exp": int(time.time()) + TOKEN_SECONDS,
            "jti": uuid.uuid4().hex,
            "nats_subject": subject,
            "body_sha256": hashlib.sha256(body).hexdigest(),
            "user": "reporting",
        }
        signed = f"{encoded({'alg': 'HS256', 'typ': 'JWT'})}.{encoded(claims)}"
        key = self.file.with_suffix(".key").read_bytes().strip()
        return f"{signed}.{signature(key, signed).decode()}"

    async def keep_triggers(self):
        """At start-up, on each saving, and now and then for what went wrong unseen."""
        applied, applied_at = None, 0
        while True:
            saved = self.file.read_text()
            if saved != applied or time.monotonic() > applied_at + RECONCILE_EVERY:
                try:
                    self.reports = tomllib.loads(saved)["reports"]
                    await self.reconcile()
                    applied, applied_at = saved, time.monotonic()
                except (tomllib.TOMLDecodeError, KeyError, Rejected) as error:
                    # A file that is empty, as it is while it is written, removes nothing.
                    say(f"{self.name}: nothing is saved: {error!r}")
                    applied, applied_at = saved, time.monotonic()
                except TryAgain as reason:
                    say(f"{self.name}: will try again: {reason}")
            await asyncio.sleep(LOOK_EVERY)

    async def reconcile(self):
        triggers = await self.triggers()
        changes = [self.save(report, triggers.pop(report, None)) for report in self.reports]
        changes += [self.remove(report, job) for report, job in triggers.items()]
        for failure in await asyncio.gather(*changes, return_exceptions=True):
            if failure:
                raise failure

    async def triggers(self):
        """By report."""
        found, page = {}, {"after": None}
        while "after" in page:
            page = await self.ask(
                "jobs.list", pattern=f"{TRIGGER}*", after=page["after"], limit=500
            )
            for job in page["jobs"]:
                found[job["name"].removeprefix(f"{self.name}/{TRIGGER}")] = job
        return found

    async def save(self, report, job):
        typed = self.reports[report]
        if not isinstance(typed, dict):
            return say(f"{self.name}: {report!r} is not saved: write {{ schedule = ... }}")
        wanted = {
            "schedule": str(typed.get("schedule", "")),
            "timezone": str(typed.get("timezone", "UTC")),
            "action": "nats_publish",
            "payload": {
                "subject": f"reports.{self.name}.run",
                "receiver": RECEIVER,
                "body": {"report": report},
            },
        }
        if job and all(job[field] == value for field, value in wanted.items()):
            return None
        try:
            # With if_version, a request that was held up cannot undo a later one.
            version = job["version"] if job else 0
            name = f"{self.name}/{TRIGGER}{report}"  # in full, since it may have a slash
            reply = await self.ask("jobs.put", name=name, if_version=version, **wanted)
        except Rejected as error:
            return say(f"{self.name}: {report!r} is not saved: {error}")
        coming = next(iter(reply["next"]), "none")
        return say(f"{self.name}: {report!r} is saved; next run: {coming}")

    async def remove(self, report, job):
        await self.ask("jobs.remove", name=job["name"], if_version=job["version"])
        say(f"{self.name}: {report!r} is removed")

    async def on_trigger(self, message):
        try:
            report = self.report_in(message)
            say(f"{self.name}: running {report!r}")
            reply = {"accepted": report}
        except Refused as reason:
            say(f"{self.name}: refused a trigger: {reason}")
            reply = {"error": str(reason)}
        if message.reply:
            await self.client.publish(message.reply, json.dumps(reply).encode())

    def report_in(self, message):
        keys = self.file.with_name("receiver.key").read_bytes().split()
        claims = verify(message, keys, RECEIVER)
        if claims["sub"] != SCHEDULER:
            raise Refused("it is from another scheduler")
        # Any tenant that is allowed the subject can have it signed for us.
        if claims.get("tenant") != self.name:
            raise Refused("it is not this tenant's")
        report = claims["job"].removeprefix(f"{self.name}/{TRIGGER}")
        if report not in self.reports:
            raise Refused(f"no report {report!r}")
        return report

    async def on_event(self, message):
        event = json.loads(message.data)
        say(f"{self.name}: firing {event['firing_id']} of {event['job_name']!r}: {event['status']}")


async def serve(folder):
    async def on_error(error):
        print(f"reporting: {error!r}", file=sys.stderr)

    servers = os.environ["NATS_URL"].split(",")
    inbox = os.environ.get("NATS_INBOX_PREFIX") or "_INBOX"
    client = await nats.connect(
        servers, inbox_prefix=inbox, max_reconnect_attempts=-1, error_cb=on_error
    )
    try:
        tenants = [Tenant(client, file) for file in sorted(folder.glob("*.toml"))]
        for tenant in tenants:
            await client.subscribe(f"reports.{tenant.name}.run", RECEIVER, cb=tenant.on_trigger)
            await client.subscribe(f"{SCHEDULER}.v1.events.{tenant.name}.*", cb=tenant.on_event)
        await asyncio.gather(*(tenant.keep_triggers() for tenant in tenants))
    finally:
        await client.close()


if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isdir(sys.argv[1]) or not os.environ.get("NATS_URL"):
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(Path(sys.argv[1])))
