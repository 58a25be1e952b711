"""A plan that was made ahead is the plan that the claim would have made."""

from contextlib import closing
from random import Random

from scheduler import plan
from sql.clock import Clock, Intervals
from sql.foresight import Foresight
from sql.roster import Roster
from sql.store.cycle import DueGroup, Line
from sql.store.daemon import Store

DUE = 4_102_444_800  # 2100-01-01, at midnight in UTC
ZONES = ["UTC", "Europe/Berlin", "Asia/Kathmandu"]
SCHEDULES = ["@daily", "@hourly", "@every 2h", "0 0,1 1 1 *", "@at 2100-01-01T00:00Z", "@trouble"]


def test_it_plans_as_the_claim_would(db):
    timings = [(schedule, zone) for schedule in [*SCHEDULES, "unreadable"] for zone in ZONES]
    for n, (schedule, zone) in enumerate(timings):
        db.put_sql(f"{n}", "SELECT 1", timezone=zone)
        due = "schedule = %s, pending = false, next_at = to_timestamp(%s)"
        db.rows(f"UPDATE scheduler.job SET {due} WHERE name = %s", schedule, DUE, f"{n}")
    planned = []

    def counted(group, now):
        planned.append(group)
        return plan(group, now)

    chance, spared = Random(1), 0
    store = Store(db.url, "test", Roster(lambda: None), Intervals(), [], may_install=False)
    with closing(store):
        for _ in range(30):
            foresight = Foresight(Clock(Intervals()), counted)
            foresight.expect({Line("execute_sql", ""): DUE}, busy=False)
            while foresight.due_at < float("inf"):
                foresight.step(store)
            planned.clear()
            for schedule, zone in timings:
                odd = chance.choice(
                    [{}, {}, {"pending": True}, {"request": "r"}, {"limited": True}]
                )
                group = DueGroup("{j}", schedule, zone, DUE, delay=chance.choice([0, 1800]), **odd)
                now = DUE + group.delay + chance.choice([0, 0.2, 3599, 3600, 7200, 10**8])
                assert foresight.plan(group, now) == plan(group, now), (group, now)
            spared += len(timings) - len(planned)
    assert spared > 30
