"""What an import reads: from pg_cron's database, and from the scheduler's."""

from typing import Any, NamedTuple

from sql.client import Client, Instant


class Server(NamedTuple):
    address: str  # by which this connection reached it
    started_at: Instant
    port: int
    database: str


class Extension(NamedTuple):
    installed_version: str
    default_version: str


class CronAccess(NamedTuple):
    role: str
    hidden: bool  # row security hides other roles' jobs
    may_alter: bool


class CronJob(NamedTuple):
    jobid: int
    schedule: str
    command: str
    nodename: str
    nodeport: int
    database: str
    username: str
    # Early versions of pg_cron lack these.
    active: bool = True
    jobname: str | None = None


class ImportedJob(NamedTuple):
    description: str
    name: str
    statement: str | None


class DaemonIdentity(NamedTuple):
    role: str
    databases: list[str]  # that it may connect to


def _cron_job(**columns: Any) -> CronJob:
    return CronJob(**{name: value for name, value in columns.items() if name in CronJob._fields})


class PgCronStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def server(self) -> Server:
        info = self._client.conn.info
        return self._client.row(Server, "which_server", address=f"{info.host}:{info.port}")

    def extension(self) -> Extension | None:
        return self._client.first(Extension, "pg_cron_extension")

    def access(self) -> CronAccess:
        return self._client.row(CronAccess, "pg_cron_access")

    def timezone(self) -> str:
        """Empty if pg_cron has no such setting."""
        return self._client.value(str, "pg_cron_timezone")

    def jobs(self) -> list[CronJob]:
        return self._client.rows(_cron_job, "pg_cron_jobs")

    def imported(self, descriptions: list[str]) -> list[ImportedJob]:
        return self._client.rows(ImportedJob, "imported_jobs", descriptions=descriptions)

    def daemon_identity(self) -> DaemonIdentity:
        return self._client.row(DaemonIdentity, "daemon_identity")
