"""While an old transaction keeps every dead row, the loop does not walk through them all."""

from tests.support.servers import wait_for
from tests.support.staging import AT_THE_GATE, first_outcome, gate, prompt, transaction, until_state

DEAD = 2000
# Adds up the entries of the index that the loop has read, as its next heartbeat finds them.
SPY = """
CREATE TABLE entries_read (at serial, entries bigint);
CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.entries_read (entries)
    VALUES (pg_stat_get_xact_tuples_returned('scheduler.job_due'::regclass));
    RETURN NULL;
END $$;
CREATE TRIGGER before_lock AFTER UPDATE ON scheduler.daemon FOR EACH ROW EXECUTE FUNCTION spy();
CREATE TRIGGER after_lock AFTER INSERT ON scheduler.running FOR EACH ROW EXECUTE FUNCTION spy()"""
DEAD_ROWS = f"""DO $$ BEGIN FOR n IN 1..{DEAD} LOOP
    UPDATE scheduler.job SET next_at = now() - n * interval '1 minute' WHERE name = 'old';
END LOOP; UPDATE scheduler.job SET next_at = '2099-01-01' WHERE name = 'old'; END $$"""
MOVE_BACK = "UPDATE scheduler.job SET next_at = now() - interval '1 minute' WHERE name = 'job'"


def test_claims_start_after_the_dead_entries(db, start):
    db.put("old", "none", {})
    db.put("tick", "none", {}, "@every 1s")
    start(db, between_full_searches=3600)
    until_state(db, "old", "active")
    with transaction(db) as dump:
        dump.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TABLE scheduler.jobs")
        db.rows(DEAD_ROWS)
        prompt(db)
        seen = len(db.firings("tick"))
        wait_for(lambda: len(db.firings("tick")) > seen + 2)
        db.rows(SPY)
        wait_for(lambda: db.value("SELECT count(*) FROM entries_read") > 6)
    per_claim = "SELECT entries - lag(entries) OVER (ORDER BY at) AS entries FROM entries_read"
    assert 0 < db.value(f"SELECT max(entries) FROM ({per_claim}) AS each") < DEAD


def test_a_request_that_is_older_than_the_last_claim_still_makes_its_job_overlap(db, start):
    db.put_sql("job", AT_THE_GATE, "@yearly")
    with gate(db):
        with transaction(db) as conn:
            (firing,) = conn.execute("SELECT scheduler.fire('job')").fetchone()
            start(db)  # which plans the job, and cannot yet see the request
            until_state(db, "job", "active")
        wait_for(lambda: db.firing(firing))
        overlap = f"overlap: firing {firing} was still running"
        assert db.outcome(db.fire("job")).error == overlap
        db.put_sql("job", AT_THE_GATE, "@every 1s")
        wait_for(lambda: len(db.firings("job")) > 3)
        assert {record.error for record in db.firings("job")[1:]} == {overlap}


def test_a_job_that_is_moved_back_is_found_on_a_notification(db, start):
    db.put_sql("job", "SELECT 1", "@yearly")
    start(db, between_full_searches=3600)
    until_state(db, "job", "active")
    db.rows(f"{MOVE_BACK}; NOTIFY scheduler")
    assert first_outcome(db, "job").status == "succeeded"


def test_and_without_one_in_the_end(db, start):
    db.put_sql("job", "SELECT 1", "@yearly")
    start(db, between_full_searches=2)
    until_state(db, "job", "active")
    db.rows(MOVE_BACK)
    assert first_outcome(db, "job").status == "succeeded"
