"""A scheduler's database as a test sees it: through the SQL interface, as its ordinary owner."""

import json
from datetime import timedelta

import psycopg
from psycopg.rows import namedtuple_row

from sql import connect, schema
from tests.support.servers import wait_for

NEVER = "@at 2099-01-01T00:00"


class Database:
    def __init__(self, postgres, options="", install=True):
        self.postgres = postgres
        self.name = postgres.new_database(options)
        self.url = postgres.url(self.name, self.name)
        self._conn = None
        if install:
            schema.migrate(self.conn)

    @property
    def conn(self):
        if not self._conn or self._conn.closed:
            self._conn = connect(self.url, "test", row_factory=namedtuple_row)
            # Tests stage states by writing to the tables. Other connections are guarded.
            self._conn.execute("SET scheduler.direct_writes = on")
        return self._conn

    def close(self):
        if self._conn:
            self._conn.close()

    def rows(self, statement, *params):
        cursor = self.conn.execute(statement, params or None)
        return cursor.fetchall() if cursor.description is not None else None

    def value(self, statement, *params):
        rows = self.rows(statement, *params)
        return rows[0][0] if rows else None

    def put(self, name, action, payload, schedule=NEVER, **fields):
        """`payload` may be JSON text; `timeout` and `grace` may be seconds."""
        for key in ("timeout", "grace"):
            if isinstance(fields.get(key), int | float):
                fields[key] = timedelta(seconds=fields[key])
        named = "".join(f", {key} => %s" for key in fields)
        text = payload if isinstance(payload, str) else json.dumps(payload, ensure_ascii=False)
        call = f"SELECT scheduler.put_job(%s, %s, %s, %s::jsonb{named})"
        return self.value(call, name, schedule, action, text, *fields.values())

    def put_sql(self, name, statement, schedule=NEVER, **fields):
        return self.put(name, "execute_sql", {"statement": statement}, schedule, **fields)

    def fire(self, name):
        return self.value("SELECT scheduler.fire(%s)", name)

    def firing(self, firing_id):
        rows = self.rows("SELECT * FROM scheduler.firings WHERE id = %s", firing_id)
        return rows[0] if rows else None

    def firings(self, name, status=None):
        return self.rows(
            "SELECT * FROM scheduler.firings WHERE job_name = %s AND status = coalesce(%s, status)"
            " ORDER BY id",
            *(name, status),
        )

    def outcome(self, firing_id, timeout=30):
        """The record, once it is no longer running."""

        def ended():
            firing = self.firing(firing_id)
            return firing if firing and firing.status != "running" else None

        return wait_for(ended, timeout, f"the outcome of firing {firing_id}")

    def once(self, action, payload, name="job", **fields):
        """Define a job, fire it, and return the record."""
        self.put(name, action, payload, **fields)
        return self.outcome(self.fire(name))

    def status(self, name):
        return self.rows("SELECT * FROM scheduler.job_status WHERE name = %s", name)[0]

    def has_daemon(self, daemon):
        assert daemon.process.poll() is None, daemon.log
        try:
            return self.rows("SELECT 1 FROM scheduler.daemons WHERE pid = %s", daemon.process.pid)
        except psycopg.errors.UndefinedTable:
            return False
