"""Management over NATS, and events."""

import multiprocessing
import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from statistics import median

from tests.bench.testbed import INSERT, WORK, peak_megabytes, show
from tests.support.nats_client import NatsClient
from tests.support.service import SERVING, Service, read_reply, trigger

AT_A_TIME = 64
FLOOD_SECONDS = 10
ZONES = "UTC", "Europe/Berlin", "America/New_York", "Asia/Tokyo"
LATE = """SELECT date_part('epoch', at - date_trunc('second', at)) * 1000 FROM effect"""


@contextmanager
def _served(testbed):
    with (
        testbed.database() as db,
        testbed.daemon(db, command=SERVING) as daemon,
        NatsClient(testbed.nats) as client,
    ):
        service = Service(db, client, "bench", max_jobs=10**7)
        service.wait_until_served()
        yield db, daemon, service


def _puts(service, kind, count):
    """Signed ahead, so that signing takes nothing from the cores meanwhile."""
    return [
        service.sign(
            "jobs.put",
            trigger(
                "bench",
                name=f"{kind}-{n}",
                schedule=f"{n % 60} {n // 60 % 24} 1 6 *",
                timezone=ZONES[n % len(ZONES)],
            ),
        )
        for n in range(count)
    ]


def requests(testbed):
    with _served(testbed) as (db, _, service):
        took = []
        for signed in _puts(service, "lone", 200):
            time.sleep(0.02)
            began = time.perf_counter()
            assert service.send(signed).code == 200
            took.append((time.perf_counter() - began) * 1000)
        figure = f"median {median(took):.1f} ms, p95 {sorted(took)[189]:.1f} ms (of {len(took)})"
        show("A lone `jobs.put`", figure, "10 ms", median(took) <= 10)

        rates = [_rate(service, _puts(service, n, testbed.jobs)) for n in range(testbed.repeats)]
        what = f"{testbed.jobs:,} `jobs.put`, {AT_A_TIME} at a time"
        show(what, f"{median(rates):,.0f}/s", "2,000/s", median(rates) >= 2000)
        jobs = db.value("SELECT count(scheduler.fire(name)) FROM scheduler.jobs")
        while db.rows("SELECT FROM scheduler.request LIMIT 1"):
            time.sleep(0.5)
        for endpoint, body in (
            ("jobs.get", {"name": "lone-7"}),
            ("jobs.list", {"limit": 100}),
            ("firings.list", {"limit": 100}),
            ("firings.list", {"pattern": "lone-7"}),
        ):
            took = []
            for signed in [service.sign(endpoint, body) for _ in range(9)]:
                began = time.perf_counter()
                assert service.send(signed).code == 200
                took.append((time.perf_counter() - began) * 1000)
            show(
                f"`{endpoint}` with {', '.join(body)}, among {jobs:,} jobs",
                f"{median(took):.0f} ms",
            )


def _rate(service, requests):
    left, codes, done = list(requests), [], threading.Event()

    def send_next():
        if left:
            service.client.publish(*left.pop(), reply=inbox)

    def on_reply(message):
        codes.append(read_reply(message).code)
        send_next()
        if len(codes) == len(requests):
            done.set()

    inbox = f"_INBOX.rate{id(left)}{time.time_ns()}"
    service.client.respond(inbox, on_reply)
    began = time.perf_counter()
    for _ in range(AT_A_TIME):
        send_next()
    assert done.wait(300) and set(codes) == {200}
    return len(requests) / (time.perf_counter() - began)


def events(testbed):
    with testbed.database() as plain, testbed.daemon(plain), _served(testbed) as (db, _, _):
        for work, kind in WORK.items():
            before, rate = testbed.in_turn(
                *(partial(testbed.vacuumed_burst, each, [kind]) for each in (plain, db))
            )
            figure = f"{rate:,.0f}/s: {rate / before:.0%} of the plain rate"
            show(f"{testbed.jobs:,} {work} with events", figure, "70%", rate >= 0.7 * before)


def _wire(signed):
    head = f"NATS/1.0\r\nAuthorization: {signed.headers['Authorization']}\r\n\r\n".encode()
    line = f"HPUB {signed.subject} _INBOX.nobody {len(head)} {len(head + signed.body)}\r\n"
    return line.encode() + head + signed.body + b"\r\n"


def _flood(port, data):
    """As fast as the server takes it."""
    server = socket.create_connection(("127.0.0.1", port))
    server.sendall(b'CONNECT {"verbose":false,"headers":true}\r\n')
    while True:
        server.sendall(data)


def floods(testbed):
    kinds = {
        "valid requests": lambda service: _puts(service, "flood", 30_000),
        "forged tokens": lambda service: [service.sign("jobs.list", {}, key="k" * 64)] * 1000,
        "valid requests of 900 KB": lambda service: [
            service.sign("jobs.put", trigger("bench", name="big", payload={"n": [0.5] * 180_000}))
            for _ in range(100)
        ],
    }
    for kind, make in kinds.items():
        with _served(testbed) as (db, daemon, service):
            data = b"".join(map(_wire, make(service)))
            flooder = multiprocessing.Process(target=_flood, args=(testbed.nats.port, data))
            db.put_sql("neighbour", INSERT, "@every 1s")
            flooder.start()
            time.sleep(FLOOD_SECONDS)
            late, memory = [row[0] for row in db.rows(LATE)], peak_megabytes(daemon)
            flooder.kill()
            flooder.join()
        show(
            f"A one-second statement, in a flood of {kind}",
            f"fired {len(late)} times in {FLOOD_SECONDS} s, median {median(late):.0f} ms late,"
            f" worst {max(late):.0f} ms; {memory:.0f} MB",
            "100 ms",
            len(late) >= FLOOD_SECONDS - 1 and max(late) <= 100,
        )
