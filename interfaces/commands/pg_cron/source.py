"""What pg_cron's database tells. It is only read."""

import re
from typing import NamedTuple

import psycopg

from interfaces.commands.command import reach
from jobs.errors import BadInput
from sql import Unusable
from sql.client import Client
from sql.store.pg_cron import CronAccess, CronJob, PgCronStore, Server

# Of pg_cron's versions.
_FIRST_WITH_TIMEZONE = [1, 5]
_FIRST_WITH_SECONDS = [1, 5]
_FIRST_WITH_LAST_DAY = [1, 6]

_CRON_FIELDS = 5
_SECONDS = re.compile(r"0*([1-9]|[1-5][0-9]) seconds?")
_TRUE = ("on", "true", "yes", "1")


class Source(NamedTuple):
    url: str
    server: Server
    version: list[int]
    access: CronAccess
    jobs: list[CronJob]
    dependents: list[str]
    last_jobid: int
    timezone: str
    match_dom_and_dow: bool
    use_background_workers: bool
    launch_active_jobs: bool

    def has_form_of(self, schedule: str) -> bool:
        """Some builds of pg_cron store a schedule of a form that they do not know."""
        words = schedule.lower().split()
        if _SECONDS.fullmatch(" ".join(words)):
            return self.version >= _FIRST_WITH_SECONDS
        if "$" in schedule and self.version < _FIRST_WITH_LAST_DAY:
            return False
        return len(words) >= _CRON_FIELDS or (len(words) == 1 and words[0].startswith("@"))


def read_source(url: str, timezone: str | None, notes: list[str]) -> Source:
    """`timezone` takes the place of pg_cron's."""
    with reach(url, "--from") as conn:
        cron = PgCronStore(Client(conn))
        server, extension = cron.server(), cron.extension()
        if not extension:
            raise BadInput(
                f"database {server.database!r} has no pg_cron",
                "name the one in cron.database_name with --from URL",
            )
        try:
            access, jobs = cron.access(), cron.jobs()
        except psycopg.errors.InsufficientPrivilege as error:
            remedy = "name a superuser, or a role that uses pg_cron, in --from URL"
            raise Unusable(str(error.diag.message_primary), remedy) from None
        if access.hidden:
            notes.append(
                f"Row security shows {access.role} only its own jobs, so there may be more. "
                "To see all, name a superuser in --from."
            )
        version = max(_numbers(extension.installed_version), _numbers(extension.default_version))
        source = Source(
            url=url,
            server=server,
            version=version,
            access=access,
            jobs=jobs,
            dependents=cron.dependents(),
            last_jobid=max([cron.last_jobid(), *(job.jobid for job in jobs)]),
            timezone=timezone or _timezone(cron, version, notes),
            match_dom_and_dow=_switch(cron, "cron.match_dom_and_dow", "off", notes),
            use_background_workers=_switch(cron, "cron.use_background_workers", "off", notes),
            launch_active_jobs=_switch(cron, "cron.launch_active_jobs", "on", notes),
        )
    if not source.launch_active_jobs:
        notes.append("cron.launch_active_jobs is off, so no job runs there, and none is resumed.")
    return source


def _switch(cron: PgCronStore, name: str, usual: str, notes: list[str]) -> bool:
    try:
        value = cron.setting(name) or usual
    except psycopg.errors.InsufficientPrivilege:
        notes.append(f"This role may not read {name}, which is taken to be {usual}.")
        value = usual
    return value.lower() in _TRUE


def _timezone(cron: PgCronStore, version: list[int], notes: list[str]) -> str:
    try:
        zone = cron.setting("cron.timezone")
    except psycopg.errors.InsufficientPrivilege:
        raise BadInput(
            "this role may not read cron.timezone",
            "give its value with --timezone (GMT unless it was set), or name a superuser in --from",
        ) from None
    if zone and version < _FIRST_WITH_TIMEZONE:
        notes.append(
            f"cron.timezone is {zone}, but pg_cron before 1.5 ignores it and runs in UTC. "
            "So do these jobs, unless you give --timezone."
        )
        return "UTC"
    return "UTC" if not zone or zone.upper() == "GMT" else zone


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
