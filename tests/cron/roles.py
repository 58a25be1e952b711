"""Roles of a test's own, each with a session."""

from contextlib import ExitStack

import psycopg
from psycopg.rows import namedtuple_row
from psycopg.types.json import Jsonb


class Session:
    def __init__(self, postgres, database, role):
        self.role = role
        url = postgres.url(database, role)
        self.conn = psycopg.connect(url, autocommit=True, row_factory=namedtuple_row)

    def close(self):
        self.conn.close()

    def rows(self, statement, *params):
        cursor = self.conn.execute(statement, params or None)
        return cursor.fetchall() if cursor.description is not None else cursor.statusmessage

    def value(self, statement, *params):
        return self.rows(statement, *params)[0][0]

    def refusal(self, statement, *params):
        try:
            self.rows(statement, *params)
        except psycopg.Error as error:
            return f"{error.sqlstate} {error.diag.message_primary}"
        raise AssertionError(f"not refused: {statement}")


class Roles(ExitStack):
    def __init__(self, db):
        super().__init__()
        self.db = db

    def session(self, role):
        session = Session(self.db.postgres, self.db.name, role)
        self.callback(session.close)
        return session

    def new(self, suffix, level=None):
        role = f"{self.db.name}_{suffix}"
        self.db.postgres.admin(f"CREATE ROLE {role} LOGIN; GRANT {role} TO {self.db.name}")
        if level:
            self.db.rows("SELECT scheduler.grant_access(%s, %s)", role, level)
        return self.session(role)

    def member(self, tenant, level="manage"):
        """Of a new tenant, whose statements run as it."""
        member = self.new(tenant)
        allow = Jsonb({"execute_sql": {"role": member.role}})
        self.db.rows("SELECT scheduler.put_tenant(%s, %s)", tenant, allow)
        self.db.rows("SELECT scheduler.grant_access(%s, %s, %s)", member.role, level, tenant)
        return member
