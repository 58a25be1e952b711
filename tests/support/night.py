"""Records of the past, staged for a timeline."""

from datetime import timedelta

RECORDS = """
INSERT INTO scheduler.{table} (id, scheduled_for, due_at, started_at, ended_at, job_version, manual,
                               job_name, tenant_id, action, daemon, status, error)
SELECT nextval('scheduler.firing_id'), at - %s, NULL, CASE WHEN %s THEN at END, at + %s, 1, false,
       name, tenant_id, action, 'staged', %s, %s
FROM scheduler.job, unnest(%s::timestamptz[]) AS at WHERE name = %s"""


def minutes(number):
    return timedelta(minutes=number)


def ran(db, name, starts, took, status="succeeded", error=None, waited=0):
    """Records that start at these instants. `took` and `waited` are minutes."""
    running = status == "running"
    db.rows(
        RECORDS.format(table="running" if running else "finished"),
        *(minutes(waited), status != "skipped", None if running else minutes(took)),
        *(status, error, starts, name),
    )


def nightly(db, name, start, usual, took=None, **outcome):
    """A daily job whose latest firing was at `start`, after five nights of its usual time."""
    db.put_sql(name, "SELECT 'secret payload'", f"{start.minute} {start.hour} * * *")
    ran(db, name, [start - timedelta(days=days) for days in range(5, 0, -1)], usual)
    ran(db, name, [start], took or usual, **outcome)


def bad_night(db, start):
    """reindex took five times as long, and so met backup and export, which failed."""
    nightly(db, "reindex", start, usual=30, took=150)
    nightly(db, "backup", start + minutes(60), usual=70)
    nightly(db, "export", start + minutes(90), 25, 20, status="failed", error="55P03: lock timeout")
