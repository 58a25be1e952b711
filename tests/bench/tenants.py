"""As many tenants as a plain burst has jobs, with ten jobs each."""

import json
from functools import partial

from psycopg.conninfo import make_conninfo

from tests.bench.scale import grow
from tests.bench.testbed import WORK, seconds, show
from tests.support.command import scheduler
from tests.support.tenants import new_role

JOBS_EACH = 10
IN_TENANTS = f"'t' || n / {JOBS_EACH} || '/job-' || n"
ALLOW = {
    "nats_publish": {"subjects": ["bench.>"]},
    "send_mq_message": {"queues": ["bench", "jetstream:bench.>"]},
}


def make_tenants(db, tenants):
    db.rows(
        "SELECT count(scheduler.put_tenant('t' || n, %s::jsonb)) FROM generate_series(0, %s - 1) n",
        *(json.dumps(ALLOW), tenants),
    )


def bursts(testbed):
    """The plain jobs have the same names, which no tenant owns."""
    options = {"jobs": testbed.jobs * JOBS_EACH, "name": IN_TENANTS}
    with testbed.database() as plain, testbed.database() as shared:
        make_tenants(shared, testbed.jobs)
        with testbed.daemon(plain), testbed.daemon(shared):
            for work, kind in list(WORK.items())[1:]:
                before, rate = testbed.in_turn(
                    *(
                        partial(testbed.vacuumed_burst, db, [kind], **options)
                        for db in (plain, shared)
                    )
                )
                show(
                    f"{options['jobs']:,} {work} of {testbed.jobs:,} tenants",
                    f"{rate:,.0f}/s: {rate / before:.0%} of the plain rate",
                    "90%",
                    rate >= 0.9 * before,
                )


def commands(testbed):
    firings = testbed.jobs * 500
    with testbed.database() as db:
        make_tenants(db, testbed.jobs)
        grow(db, testbed.jobs * JOBS_EACH, firings, IN_TENANTS)
        member = make_conninfo(db.url, user=new_role(db, "member", "manage", tenant="t7"))
        for who, url in (("A member's", member), ("The owner's", db.url)):
            for line in ("status", "show t7/job-77", "history", "history --failed"):
                took = seconds(partial(scheduler, url, *line.split()), 3)
                what = f"{who} `{line}` with {testbed.jobs:,} tenants and {firings:,} firings"
                show(what, f"{took:.2f} s", "0.5 s", took < 0.5)
