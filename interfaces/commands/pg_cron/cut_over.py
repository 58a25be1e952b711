"""The steps from an import to jobs that run here. pg_cron stops first, so nothing fires twice."""

import shlex
from collections.abc import Iterator
from typing import NamedTuple

from interfaces.commands import output
from interfaces.commands.pg_cron.plan import Move, Plan
from interfaces.commands.pg_cron.source import Source
from sql.store.pg_cron import Role, Server

# It may have unscheduled itself, and must not run again here.
_IF_GONE = "Leave any that is gone out of the last step"


class Step(NamedTuple):
    text: str
    kind: str  # of its lines: sql, shell or passwords
    lines: list[str]


class CutOver(NamedTuple):
    steps: list[Step]
    # The two steps that no cut-over does without.
    sql: list[str]
    command: str | None


def cut_over(plan: Plan, source: Source, ours: Server, elsewhere: str) -> CutOver:
    moves = [move for move in plan.moves if move.result != "left"]
    active = [move for move in moves if move.job.active]
    call = "alter_job({}, active := false)" if source.access.may_alter else "unschedule({})"
    stop = [f"SELECT cron.{call.format(move.job.jobid)};" for move in active]
    start = _resume([move for move in active if source.launch_active_jobs and not move.never_ran])
    there = f"in database {source.server.database}{elsewhere}"
    steps = [
        *_admit_roles(moves, plan, ours),
        Step(f"While none runs, stop the jobs in pg_cron, {there}. {_IF_GONE}", "sql", stop),
    ]
    if takes_all(plan, source):
        drop = f"As a superuser, drop the extension and its history, {there}"
        steps += [
            Step(drop, "sql", ["DROP EXTENSION pg_cron;"]),
            Step(
                f"Add the schema cron, as a role with CREATE on database {ours.database}",
                "shell",
                ["scheduler init --pg-cron"],
            ),
        ]
    steps.append(Step("Start the jobs here", "shell", [start] if start else []))
    return CutOver([step for step in steps if step.lines], stop, start)


def takes_all(plan: Plan, source: Source) -> bool:
    """Whether no job would be lost with the extension."""
    return not source.access.hidden and all(move.result != "left" for move in plan.moves)


def _admit_roles(moves: list[Move], plan: Plan, ours: Server) -> Iterator[Step]:
    tenants = {
        move.tenant: plan.roles[move.job.username]
        for move in moves
        if move.tenant and move.job.username in plan.roles
    }
    roles = sorted({role.name: role for role in tenants.values()}.values())
    yield Step(
        f"As a superuser, let the daemon act for each role, in database {ours.database}",
        "sql",
        [line for role in roles for line in _membership(role, plan.daemon)],
    )
    yield Step(
        "Let the daemon log in as each role. If the server asks for passwords, add these lines to "
        "the daemon's ~/.pgpass",
        "passwords",
        [f"*:{ours.port}:*:{_in_password_file(role.name)}:PASSWORD" for role in roles],
    )
    yield Step(
        "Let each role manage its own jobs",
        "shell",
        [
            shlex.join(["scheduler", "grant", *_words([role.name, "manage"], "--tenant", tenant)])
            for tenant, role in sorted(tenants.items())
        ],
    )


def _membership(role: Role, daemon: Role) -> Iterator[str]:
    if role.daemon_is_member:
        return
    if role.is_superuser:
        yield "-- This role is a superuser: whoever may define a job with no tenant becomes one."
        yield "-- To avoid that, remove its jobs here and import again with --adopt."
    if role.is_member_of_daemon:
        yield "-- Membership cannot go both ways. Grant the role what it needs of the daemon's."
        yield f"REVOKE {daemon.sql_name} FROM {role.sql_name};"
    yield f"GRANT {role.sql_name} TO {daemon.sql_name};"


def _in_password_file(word: str) -> str:
    return word.replace("\\", "\\\\").replace(":", "\\:")


def _resume(moves: list[Move]) -> str | None:
    names = [move.draft.name for move in moves]
    return shlex.join(["scheduler", "resume", *_words(names)]) if names else None


def _words(names: list[str], *options: str) -> list[str]:
    """So that no name is taken for an option."""
    if any(name.startswith("-") for name in names):
        return [*options, "--", *names]
    return [*names, *options]


def print_steps(steps: list[Step]) -> None:
    if steps:
        output.line()
        output.line("To cut over, take these steps in order.")
    for number, step in enumerate(steps, start=1):
        output.line(f"{number}. {step.text}:")
        for line in step.lines:
            output.line(f"  {line}")
