"""What will behave differently, for the person who imports to know before the cut-over."""

import re
import shlex
from collections.abc import Iterator

import psycopg
from psycopg.conninfo import make_conninfo

from interfaces.commands.command import reach
from interfaces.commands.pg_cron.plan import Move, Plan
from interfaces.commands.pg_cron.source import Source
from jobs.errors import Explained
from sql.client import Client
from sql.store.pg_cron import PgCronStore, Server

_MENTIONS_CRON = re.compile(r'(?<![\w$])"?cron"?\s*\.', re.IGNORECASE)


def notes_on(plan: Plan, source: Source, ours: Server) -> Iterator[str]:
    moves = [move for move in plan.moves if move.result != "left"]
    for move in moves:
        yield from _on_schedule(move)
        if _MENTIONS_CRON.search(move.job.command):
            yield _on_calling_cron(move, ours.database)
    yield from _on_adopted(moves, plan.daemon.name, source)
    for dependent in source.dependents:
        yield (
            f"{dependent} is bound to the extension, and keeps it from being dropped. Drop it "
            "first, and create it again after `scheduler init --pg-cron`."
        )
    with_jobs = {job.username for job in source.jobs}
    for role in source.access.users:
        if role not in {plan.daemon.name, *with_jobs, *plan.tenant_roles.values()}:
            yield (
                f"{role} may use pg_cron, but has no job there. If it schedules any, give it a "
                f"tenant: scheduler tenant put NAME {shlex.quote(f'execute_sql.role={role}')}"
            )
    if source.use_background_workers and any(move.tenant for move in moves):
        yield (
            "cron.use_background_workers is on, so these roles never had to log in. "
            "From now on pg_hba.conf must admit them."
        )


def _on_schedule(move: Move) -> Iterator[str]:
    name, written, ours = move.draft.name, move.job.schedule, move.draft.definition["schedule"]
    if move.never_ran:
        yield (
            f"{name}: this pg_cron never ran the schedule {written!r} as it is written. "
            "Here it would, so it stays paused until you resume it."
        )
    elif ours != written and not move.earlier:
        yield f"{name}: what {written!r} means to pg_cron is spelled {ours!r} here."


def _on_calling_cron(move: Move, our_database: str) -> str:
    if move.job.database == our_database:
        advice = "that works again after `scheduler init --pg-cron`"
    else:
        advice = f"the schema will be in database {our_database}, not in {move.job.database}"
    return f"{move.draft.name}: its command mentions cron., and {advice}."


def _on_adopted(moves: list[Move], daemon: str, source: Source) -> Iterator[str]:
    losses: dict[tuple[str, str], list[str]] = {}
    for move in moves:
        role, database = move.job.username, move.job.database
        if not move.tenant and role != daemon:
            if (role, database) not in losses:
                losses[role, database] = list(_losses(source.url, role, database))
            for loss in losses[role, database]:
                yield f"{move.draft.name}: it runs as {daemon}, {loss}."


def _losses(url: str, role: str, database: str) -> Iterator[str]:
    try:
        with reach(make_conninfo(url, dbname=database), "--from") as conn:
            traits = PgCronStore(Client(conn)).traits(role)
    except (Explained, psycopg.Error):
        yield f"and --from cannot look into database {database} to see what {role} has there"
        return
    if traits.settings:
        yield f"without the settings of {role}: {', '.join(traits.settings)}"
    if traits.has_schema:
        yield f"so schema {role} is no longer in its search_path"
    if traits.secured_tables:
        yield f"to whom row security may show other rows of {', '.join(traits.secured_tables)}"
