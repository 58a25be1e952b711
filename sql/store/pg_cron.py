"""What an import reads from pg_cron's database, and what it does in the scheduler's."""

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
    users: list[str]  # the roles that were granted the schema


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


class Traits(NamedTuple):
    """What makes a role's statements in a database differ from another's, besides privileges."""

    settings: list[str]  # their names
    has_schema: bool  # of its own name
    secured_tables: list[str]  # the first few


class ImportedJob(NamedTuple):
    description: str
    name: str
    short_name: str
    tenant: str | None
    statement: str | None


class Role(NamedTuple):
    name: str
    sql_name: str
    can_log_in: bool
    is_superuser: bool
    daemon_is_member: bool
    is_member_of_daemon: bool
    databases: list[str]  # that it may connect to


class Reading(NamedTuple):
    schedule: str | None  # that means here what pg_cron's means there
    never_runs: bool


class TenantRole(NamedTuple):
    tenant: str
    role: str | None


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

    def setting(self, name: str) -> str:
        """Empty if pg_cron has no such setting."""
        return self._client.value(str, "pg_cron_setting", name=name)

    def jobs(self) -> list[CronJob]:
        return self._client.rows(_cron_job, "pg_cron_jobs")

    def dependents(self) -> list[str]:
        """Users' views and functions that DROP EXTENSION would not leave."""
        return self._client.values(str, "pg_cron_dependents")

    def last_jobid(self) -> int:
        """0 if there was none, or if this role may not know."""
        return self._client.value(int, "pg_cron_last_jobid")

    def traits(self, role: str) -> Traits:
        return self._client.row(Traits, "role_traits", role=role)


class ImportStore:
    def __init__(self, client: Client) -> None:
        self._client = client

    def daemon_role(self) -> str:
        return self._client.value(str, "daemon_role")

    def acts_as_owner(self) -> bool:
        return self._client.value(bool, "acts_as_owner")

    def roles(self, names: list[str]) -> dict[str, Role]:
        return {role.name: role for role in self._client.rows(Role, "import_roles", names=names)}

    def tenant_roles(self) -> dict[str, str | None]:
        return {row.tenant: row.role for row in self._client.rows(TenantRole, "tenant_roles")}

    def job_prefixes(self) -> list[str]:
        return self._client.values(str, "job_prefixes")

    def imported(self, descriptions: list[str]) -> list[ImportedJob]:
        return self._client.rows(ImportedJob, "imported_jobs", descriptions=descriptions)

    def respell(self, schedules: list[str], match_dom_and_dow: bool) -> list[Reading]:
        """One for each schedule, in order."""
        return self._client.rows(
            Reading, "respell_pg_cron", schedules=schedules, match_dom_and_dow=match_dom_and_dow
        )

    def set_cron_defaults(self, timezone: str, match_dom_and_dow: bool, *, replace: bool) -> None:
        self._client.run(
            "set_cron_defaults",
            timezone=timezone,
            match_dom_and_dow=match_dom_and_dow,
            replace=replace,
        )

    def skip_jobids(self, up_to: int) -> None:
        self._client.run("skip_jobids", up_to=up_to)

    def keep_jobid(self, name: str, schedule: str, job: CronJob) -> bool:
        """For a job that exists, or that this transaction creates. False if it cannot have it."""
        return self._client.value(
            bool,
            "keep_jobid",
            name=name,
            jobid=job.jobid,
            unnamed=job.jobname is None,
            written=job.schedule,
            respelled=schedule,
        )
