"""What becomes of each of pg_cron's jobs: its tenant, its name and its definition."""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count

from interfaces.commands.pg_cron.source import Source
from jobs.drafts import Draft, read_draft
from jobs.errors import BadInput
from jobs.tenants import prefix_of
from sql.store.pg_cron import CronJob, ImportStore, Role

_THIS_HOST = re.compile(r"|localhost|127\.0\.0\.1|::1|/.*")
_LONGEST_STEM = 55  # of a tenant's name, which leaves room for a number


@dataclass
class Move:
    job: CronJob
    draft: Draft
    never_ran: bool  # its schedule means nothing to this pg_cron
    tenant: str | None = None
    earlier: bool = False  # an earlier import took it

    @property
    def result(self) -> str:
        """Once its draft is validated, and until that is stored."""
        if self.draft.faults:
            return "left"
        return "present" if self.draft.version else "imported"


@dataclass
class Plan:
    moves: list[Move]
    daemon: Role
    roles: dict[str, Role]  # by name: those of pg_cron's jobs that exist here
    tenant_roles: dict[str, str | None]  # by tenant, of those that exist here


def make_plan(here: ImportStore, source: Source, adopted: list[str], elsewhere: str) -> Plan:
    daemon = here.daemon_role()
    plan = Plan(
        moves=_moves(here, source, elsewhere),
        daemon=here.roles([daemon])[daemon],
        roles=here.roles([job.username for job in source.jobs]),
        tenant_roles=here.tenant_roles(),
    )
    _find_earlier(here, plan.moves)
    new = [move for move in plan.moves if not move.earlier]
    others = [move for move in new if move.job.username not in (daemon, *adopted)]
    prefixes = [*here.job_prefixes(), *(prefix_of(move.draft.name) for move in plan.moves)]
    _give_tenants(others, plan.tenant_roles, set(filter(None, prefixes)))
    _give_names(plan.moves, daemon)
    for move in new:
        move.draft.faults.extend(_obstacles(move, plan, source))
    return plan


def _moves(here: ImportStore, source: Source, elsewhere: str) -> list[Move]:
    moves = []
    readings = here.respell([job.schedule for job in source.jobs], source.match_dom_and_dow)
    for job, reading in zip(source.jobs, readings, strict=True):
        draft = read_draft(
            job.jobname or f"pg-cron-{job.jobid}",
            {
                "schedule": reading.schedule or job.schedule,
                "timezone": source.timezone,
                "action": "execute_sql",
                "payload": {"statement": job.command, "database": job.database},
                "active": False,
                "description": f"From pg_cron job {job.jobid} of {job.username}{elsewhere}",
            },
        )
        if reading.schedule is None:
            problem = "cron.match_dom_and_dow makes both days count, and no spelling here does"
            draft.refuse("schedule", BadInput(f"schedule {job.schedule!r}: {problem}"))
        never_ran = reading.never_runs or not source.has_form_of(job.schedule)
        moves.append(Move(job, draft, never_ran))
    return moves


def _find_earlier(here: ImportStore, moves: list[Move]) -> None:
    """A job that was imported before keeps its name and its tenant."""
    copies = defaultdict(list)
    for copy in here.imported([move.draft.definition["description"] for move in moves]):
        copies[copy.description].append(copy)
    for move in moves:
        # An id alone proves nothing: they start again when the extension is created again.
        usual = (move.draft.name, f"{move.draft.name}-{move.job.jobid}")
        for copy in copies[move.draft.definition["description"]]:
            if copy.short_name in usual or copy.statement == move.job.command:
                move.earlier, move.draft.name, move.tenant = True, copy.name, copy.tenant


def _give_tenants(
    moves: list[Move], tenant_roles: dict[str, str | None], prefixes: set[str]
) -> None:
    """Each role keeps a tenant that runs as it already, or else gets one that is named after it."""
    tenants = {role: tenant for tenant, role in sorted(tenant_roles.items(), reverse=True)}
    taken = prefixes | tenant_roles.keys()
    # A role whose name will do as it is comes first, so that no other takes it.
    for role in sorted({move.job.username for move in moves}, key=lambda r: (_stem(r) != r, r)):
        if role not in tenants:
            numbered = (f"{_stem(role)}-{number}" for number in count(2))
            name = _stem(role)
            while name in taken:
                name = next(numbered)
            tenants[role] = name
            taken.add(name)
    for move in moves:
        move.tenant = tenants[move.job.username]
        move.draft.name = f"{move.tenant}/{move.draft.name}"


def _stem(role: str) -> str:
    return re.sub(r"[^a-z0-9_-]+", "_", role.lower()).lstrip("_-")[:_LONGEST_STEM] or "role"


def _give_names(moves: list[Move], daemon: str) -> None:
    """Each of pg_cron's roles has names of its own, but adopted ones share the daemon's."""
    taken = {move.draft.name for move in moves if move.earlier}
    uses = Counter(move.draft.name for move in moves)
    for move in moves:
        gives_way = uses[move.draft.name] > 1 and move.job.username != daemon
        if not move.earlier and (move.draft.name in taken or gives_way):
            move.draft.name += f"-{move.job.jobid}"


def _obstacles(move: Move, plan: Plan, source: Source) -> list[BadInput]:
    """What would make the job do something else here than in pg_cron."""
    job = move.job
    on_this_server = _THIS_HOST.fullmatch(job.nodename) and job.nodeport == source.server.port
    # A background worker takes no notice of the node.
    if not on_this_server and not source.use_background_workers:
        return [BadInput(f"it runs on another server, {job.nodename}:{job.nodeport}")]
    if not move.tenant and prefix_of(move.draft.name) in plan.tenant_roles:
        return [BadInput(f"its name would make it a job of tenant {prefix_of(move.draft.name)}")]
    role = plan.roles.get(job.username) if move.tenant else plan.daemon
    adopt = f"--adopt {shlex.quote(job.username)} runs it as {plan.daemon.name}"
    if not role:
        return [BadInput(f"this server has no role {job.username}", f"create it, or {adopt}")]
    if move.tenant and not role.can_log_in:
        return [BadInput(f"{role.name} may not log in", f"give it LOGIN, or {adopt}")]
    if job.database not in role.databases:
        return [BadInput(f"{role.name} cannot connect to a database {job.database!r}")]
    return []
