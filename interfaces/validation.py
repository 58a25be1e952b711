"""Validating and storing definitions, for every interface. Faults are collected, never printed."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from handlers import BaseHandler, registry
from jobs.drafts import Draft
from jobs.errors import BadInput
from jobs.schedule import Once
from jobs.zones import parse_zone
from scheduler import parse_schedule
from sql.store.jobs import JobStore

# Called before each batch of a long run with how many drafts are done, and of how many; and once
# more when all are.
Progress = Callable[[int, int], None]


class ScheduleReview(NamedTuple):
    fault: BadInput | None  # why a new job could not have the schedule now
    one_time: bool  # if so, its only possible fault is that it has passed


ScheduleCheck = Callable[[str, str], ScheduleReview]

_BATCH = 1000


def _unwatched(done: int, total: int) -> None:
    pass


class Validator:
    """Compares drafts with what is stored, and checks what differs with the daemon's own code.

    With `unchecked`, it accepts an action type for which `env` names no handler.
    """

    def __init__(self, jobs: JobStore, env: Mapping[str, str], *, unchecked: bool = False) -> None:
        self._jobs, self._env, self._unchecked = jobs, env, unchecked

    @cached_property
    def _handlers(self) -> Mapping[str, BaseHandler]:
        return registry.load(self._env)

    def validate(self, drafts: list[Draft], progress: Progress = _unwatched) -> None:
        """Give each draft its `version`, `changes` and `faults`."""
        named = [draft for draft in drafts if "name" not in draft.unreadable]
        # Many jobs share a schedule. The answer depends on the time, so it is not kept longer.
        check_schedule = cache(judge_schedule)
        for batch in _batches(named, progress):
            for draft, review in zip(batch, self._jobs.review(batch), strict=True):
                draft.version, draft.changes = review.version, review.changes
                draft.faults.extend(self._faults(draft, check_schedule))
                told = draft.unreadable | {fault.field for fault in draft.faults}
                draft.faults.extend(fault for fault in review.faults if fault.field not in told)

    def _faults(self, draft: Draft, check_schedule: ScheduleCheck) -> Iterator[BadInput]:
        """What stays as it is was accepted once: an @at may have passed since."""
        changes = set(draft.changes) - draft.unreadable
        if changes & {"schedule", "timezone"}:
            yield from _timing_faults(draft, check_schedule)
        if changes & {"action", "payload"} and "action" not in draft.unreadable:
            yield from self._action_faults(draft)

    def _action_faults(self, draft: Draft) -> Iterator[BadInput]:
        action = draft.definition["action"]
        if action not in self._handlers:
            if not self._unchecked:
                yield BadInput(
                    registry.cannot_perform(action, self._handlers),
                    "for a handler of your own, set SCHEDULER_HANDLERS or pass --unchecked",
                    field="action",
                )
        elif "payload" not in draft.unreadable:
            try:
                self._handlers[action].check(draft.definition["payload"])
            except BadInput as fault:
                yield BadInput(fault.cause, fault.remedy, field="payload")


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
