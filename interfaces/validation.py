"""Validating and storing definitions, for every interface. Faults are collected, never printed."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple, TypeVar

from handlers import BaseHandler, registry
from jobs.drafts import Draft
from jobs.errors import QUOTED_NAME, BadInput, NotAllowed
from jobs.fields import Definition
from jobs.groups import GroupDraft
from jobs.schedule import Once, Trouble, is_alert
from jobs.tenants import Tenant, TenantDraft, is_tenant_name, prefix_of
from jobs.zones import parse_zone
from scheduler import parse_schedule
from sql.store.database import Database
from sql.store.jobs import JobStore

# Called before each batch of a long run with how many drafts are done, and of how many; and once
# more when all are.
Progress = Callable[[int, int], None]


class ScheduleReview(NamedTuple):
    fault: BadInput | None  # why a new job could not have the schedule now
    one_time: bool  # if so, its only possible fault is that it has passed


ScheduleCheck = Callable[[str, str], ScheduleReview]
Named = TypeVar("Named", Draft, GroupDraft)

_BATCH = 1000


def _unwatched(done: int, total: int) -> None:
    pass


class Validator:
    """Compares drafts with what is stored, and checks what differs with the daemon's own code.

    With `unchecked`, it accepts an action type for which `env` names no handler.
    """

    def __init__(self, db: Database, env: Mapping[str, str], *, unchecked: bool = False) -> None:
        self._db, self._env, self._unchecked = db, env, unchecked
        # Those that are to be stored ahead of the jobs, and so count in place of what is there.
        self._coming_tenants: dict[str, Tenant] = {}

    @cached_property
    def _handlers(self) -> Mapping[str, BaseHandler]:
        return registry.load(self._env)

    def validate_tenants(self, drafts: list[TenantDraft]) -> None:
        """Give each its `changes` and `faults`. Their jobs are then validated against them."""
        named = [draft for draft in drafts if is_tenant_name(draft.name)]
        stored = self._db.tenants.named([draft.name for draft in named])
        for draft in named:
            draft.compare(stored.get(draft.name))
            if "allow" in draft.changes:
                draft.faults.extend(self._allow_faults(draft))
            if draft.changes:
                self._coming_tenants[draft.name] = draft

    def _allow_faults(self, tenant: Tenant) -> Iterator[BadInput]:
        for action, allowed in tenant.allow.items():
            if action not in self._handlers:
                yield from self._no_handler(action, field="allow")
                continue
            try:
                self._handlers[action].check_allow(allowed)
            except BadInput as fault:
                yield BadInput(fault.cause, fault.remedy, field=f"allow.{action}")

    def validate_groups(self, drafts: list[GroupDraft]) -> None:
        """Give each its full `name`, `stored_limit` and `faults`."""
        named = [draft for draft in drafts if all(f.field != "name" for f in draft.faults)]
        if not named:
            return
        for draft, fault in self._give_full_names(named):
            draft.faults.append(fault)
        stored, tenants = self._db.groups.all(), self._tenants_of(named)
        for draft in named:
            if draft.name in stored:
                draft.stored_limit = stored[draft.name].max_running
            if (prefix := prefix_of(draft.name)) and prefix not in tenants:
                problem = f"no tenant named {prefix[:QUOTED_NAME]!r}"
                remedy = "only a tenant's group has a slash"
                draft.faults.append(BadInput(problem, remedy, field="name"))

    def newly_refused(
        self, tenants: list[TenantDraft], leaving_out: Collection[str] = ()
    ) -> dict[str, BadInput]:
        """The stored jobs that the changed `allow` of these validated tenants does not permit."""
        changed = {t.name: t for t in tenants if "allow" in t.changes and not t.is_new}
        return {
            job.name: fault
            for job in self._db.jobs.of_tenants(list(changed))
            if job.name not in leaving_out
            for fault in _payload_faults(job.definition, changed[str(job.tenant)], self._handlers)
        }

    def validate(self, drafts: list[Draft], progress: Progress = _unwatched) -> None:
        """Give each draft its full `name`, `version`, `changes` and `faults`."""
        named = [draft for draft in drafts if "name" not in draft.unreadable]
        for draft, fault in self._give_full_names(named):
            draft.refuse("name", fault)
        tenants = self._tenants_of(named)
        # Many jobs share a schedule. The answer depends on the time, so it is not kept longer.
        check_schedule = cache(judge_schedule)
        for batch in _batches(named, progress):
            for draft, review in zip(batch, self._db.jobs.review(batch), strict=True):
                draft.version, draft.changes = review.version, review.changes
                tenant = tenants.get(prefix_of(draft.name))
                draft.faults.extend(self._faults(draft, tenant, check_schedule))
                told = draft.unreadable | {fault.field for fault in draft.faults}
                if isinstance(tenant, TenantDraft):
                    told.add("action")  # the database judged that by what is to be replaced
                draft.faults.extend(fault for fault in review.faults if fault.field not in told)

    def validate_room(self, drafts: list[Draft], removed: Collection[str]) -> None:
        """Add the faults that storing would meet only on the way, so that a plan has them too."""
        added = [draft for draft in drafts if draft.changes and not draft.version]
        tenants = self._tenants_of(added)
        kept = [name for name in self._db.jobs.names_under(list(tenants)) if name not in removed]
        for name in kept:
            tenant = tenants[prefix_of(name)]
            if isinstance(tenant, TenantDraft) and tenant.is_new and not tenant.faults:
                problem = f"job {name!r} is outside the tenant and has its prefix"
                tenant.faults.append(BadInput(problem, "remove that job first", field="name"))
        sizes = Counter(map(prefix_of, kept))
        for draft in added:
            if owner := tenants.get(prefix_of(draft.name)):
                sizes[owner.name] += 1
                if sizes[owner.name] > owner.max_jobs:
                    problem = f"tenant {owner.name!r} has reached its max_jobs of {owner.max_jobs}"
                    draft.faults.append(BadInput(problem))
                    del tenants[owner.name]  # once is enough

    def _tenants_of(self, drafts: list[Named]) -> dict[str, Tenant]:
        """With all that are coming."""
        prefixes = filter(is_tenant_name, {prefix_of(draft.name) for draft in drafts})
        return self._db.tenants.named(list(prefixes)) | self._coming_tenants

    def _give_full_names(self, drafts: list[Named]) -> list[tuple[Named, BadInput]]:
        """Returns those that cannot have theirs, and why."""
        given = [draft.name for draft in drafts]
        taken, refused = set(given), []
        for draft, name in zip(drafts, self._db.jobs.full_names(given), strict=True):
            if name != draft.name and name in taken:
                problem = f"is short for {name[:QUOTED_NAME]!r}, which is given too"
                refused.append((draft, BadInput(problem, "keep one", field="name")))
            else:
                draft.name = name
        return refused

    def _faults(
        self, draft: Draft, tenant: Tenant | None, check_schedule: ScheduleCheck
    ) -> Iterator[BadInput]:
        """What stays as it is was accepted once: an @at may have passed since."""
        changes = set(draft.changes) - draft.unreadable
        if changes & {"schedule", "timezone"}:
            yield from _timing_faults(draft, check_schedule)
        if not changes or "action" in draft.unreadable:
            return
        action = draft.definition["action"]
        if changes & {"action", "payload"} and action not in self._handlers:
            yield from self._no_handler(action, field="action")
        # What a tenant is allowed may have narrowed since.
        # And only an alert can do without a body.
        if (tenant or changes & {"action", "payload", "schedule"}) and (
            "payload" not in draft.unreadable
        ):
            yield from _payload_faults(draft.definition, tenant, self._handlers)

    def _no_handler(self, action: str, field: str) -> Iterator[BadInput]:
        if not self._unchecked:
            yield BadInput(
                registry.cannot_perform(action, self._handlers),
                "for a handler of your own, set SCHEDULER_HANDLERS or pass --unchecked",
                field=field,
            )


def check_tenants_job(draft: Draft, tenant: Tenant, handlers: Mapping[str, BaseHandler]) -> None:
    """Give it the faults that need no database. Storing finds the rest, such as a past @at."""
    for fault in _timing_faults(draft, judge_schedule):
        if not (draft.has_passed and fault.field == "schedule"):
            draft.faults.append(fault)
    if not draft.unreadable:
        draft.faults.extend(_payload_faults(draft.definition, tenant, handlers))
        if (action := draft.definition["action"]) not in handlers:
            draft.faults.append(BadInput(registry.cannot_perform(action, handlers), field="action"))


def _payload_faults(
    definition: Definition, tenant: Tenant | None, handlers: Mapping[str, BaseHandler]
) -> Iterator[BadInput]:
    action, payload = definition["action"], definition["payload"]
    if tenant and action not in tenant.allow:
        yield NotAllowed(
            f"tenant {tenant.name!r} may not use action type {action[:QUOTED_NAME]!r}",
            f"it may use {', '.join(sorted(tenant.allow)) or 'none'}",
            field="action",
        )
    elif handler := handlers.get(action):
        kind = BadInput
        try:
            # A schedule that is missing or unreadable has its own fault, and may be an alert's.
            may_be_alert = definition["schedule"] is None or is_alert(definition["schedule"])
            check = handler.check_alert if may_be_alert else handler.check
            check(payload)
            if tenant:
                kind = NotAllowed
                handler.check_permitted(payload, tenant.allow[action])
        except BadInput as fault:
            yield kind(fault.cause, fault.remedy, field="payload")


def _timing_faults(draft: Draft, check_schedule: ScheduleCheck) -> Iterator[BadInput]:
    zone = draft.definition["timezone"]
    try:
        parse_zone(zone)
    except BadInput as fault:
        yield fault
        zone = "UTC"  # the schedule may have a fault of its own
    if "schedule" in draft.unreadable:
        return
    verdict = check_schedule(draft.definition["schedule"], zone)
    if verdict.fault:
        draft.has_passed = verdict.one_time
        if not (draft.has_passed and draft.may_have_passed and not draft.version):
            yield verdict.fault


def judge_schedule(text: str, zone: str) -> ScheduleReview:
    one_time = False
    try:
        schedule = parse_schedule(text, zone)
        one_time = isinstance(schedule.form, Once)
        if not isinstance(schedule.form, Trouble):
            schedule.first(time.time())
    except BadInput as fault:
        return ScheduleReview(fault, one_time)
    return ScheduleReview(None, one_time)


def store(jobs: JobStore, drafts: list[Draft], progress: Progress = _unwatched) -> None:
    """Store the validated drafts that differ. A job that has changed since is refused."""
    # In order of name, so that two writers cannot deadlock.
    changed = sorted((draft for draft in drafts if draft.changes), key=lambda draft: draft.name)
    for batch in _batches(changed, progress):
        for draft, version in zip(batch, jobs.put(batch), strict=True):
            draft.version = version


def _batches(drafts: list[Draft], progress: Progress) -> Iterator[list[Draft]]:
    total = len(drafts)
    for start in range(0, total, _BATCH):
        if total > _BATCH:
            progress(start, total)
        yield drafts[start : start + _BATCH]
    progress(total, total)
