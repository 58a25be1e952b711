"""A release that stored no retention may have been given a long one."""

import pytest

from sql import schema
from tests.support.servers import wait_for


@pytest.mark.parametrize(("age", "days"), [(None, 30), ("200 days", 230)])
def test_history_that_was_being_kept_outlives_a_plain_start(old, start, age, days):
    first = old.firings("größe")[0].id
    # A job's latest firing is kept whatever the retention, so it shows nothing.
    old.rows("UPDATE scheduler.finished SET ended_at = '2020-01-01' WHERE job_name = 'signed'")
    if age:
        old.rows(
            "UPDATE scheduler.finished SET started_at = NULL,"
            " ended_at = now() - %s::interval - interval '1 hour' WHERE id = %s",
            *(age, first),
        )
    schema.migrate(old.conn)
    assert old.value("SELECT retention FROM scheduler.setting").days == days
    daemon = start(old)
    wait_for(lambda: old.once("none", {}))
    assert daemon.stop() == 0 and old.firing(first)
