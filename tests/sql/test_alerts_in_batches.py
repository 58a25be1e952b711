"""One statement records several firings of a job, and a step of judging may end between any two."""

import random
from itertools import pairwise, product

import pytest

from tests.sql.test_alerts import ids, put_alert, step, told
from tests.sql.test_trouble import claim, finish_together

BAD, GOOD = "failed", "succeeded"


def play(db, name, batches, steps_after, most):
    """What is told of a new job. Each batch is the outcomes of some of its firings, by number."""
    db.put(name, "any", {})
    first = next(ids) * 100_000
    for number in sorted(number for batch in batches for number in batch):
        claim(db, first + number, name)
    for turn, batch in enumerate(batches):
        finish_together(db.conn, {first + number: status for number, status in batch.items()})
        if turn in steps_after:
            step(db.conn, most)
    while db.rows("TABLE scheduler.alert_outcome"):
        step(db.conn, most)
    return [change.removeprefix(f"{name} ") for change in told(db)]


@pytest.mark.parametrize("most", [1, 2, 3])
def test_each_change_within_a_batch_is_told_once(db, most):
    put_alert(db)
    for outcomes in product([BAD, GOOD], repeat=4):
        changes = [now for before, now in pairwise([GOOD, *outcomes]) if now != before]
        assert play(db, "-".join(outcomes), [dict(enumerate(outcomes))], [], most) == changes


def test_a_batch_of_successes_ends_between_told_trouble_and_one_that_overtook_them(db):
    put_alert(db)
    batches = [{1: BAD, 4: GOOD}, {2: GOOD, 3: GOOD}]
    assert play(db, "job", batches, steps_after=[0], most=1) == [BAD, GOOD]


def test_the_last_word_on_a_job_is_true(db):
    put_alert(db)
    for seed in range(300):
        chance = random.Random(seed)
        outcomes = chance.choices([BAD, GOOD], k=7)
        batches = [{}, {}, {}]
        for number, outcome in enumerate(outcomes):
            chance.choice(batches)[number] = outcome
        steps_after = [turn for turn in range(len(batches)) if chance.random() < 0.5]
        heard = play(db, f"job{seed}", batches, steps_after, most=chance.randint(1, 3))
        assert [GOOD, *heard][-1] == outcomes[-1], seed
