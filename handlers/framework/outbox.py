"""What the loop has yet to store. It keeps all of it through an outage."""

from math import inf
from time import monotonic

from handlers.framework.firing import HANDED_BACK, ClaimedFiring
from jobs.durations import MICROSECONDS
from sql.store.cycle import Changes, HandBack, Note, OpenCycle, Outcome

# How long an outcome may wait for others, to be stored with them.
_LINGER = 0.05
# How often to ask again for jobs that someone else has locked.
RETRY_LOCKED = 0.25


class Outbox:
    def __init__(self) -> None:
        self.ended: list[ClaimedFiring] = []
        self._handed_back: list[ClaimedFiring] = []
        self._hand_back_at = inf
        self._notes: dict[int, Note] = {}

    def add(self, firing: ClaimedFiring) -> None:
        firing.payload_text = ""
        if firing.state is HANDED_BACK:
            self._handed_back.append(firing)
            self._hand_back_at = 0.0
        else:
            self.ended.append(firing)

    def note(self, note: Note) -> None:
        self._notes[note.id] = note

    def firings(self) -> list[ClaimedFiring]:
        return self.ended + self._handed_back

    def due_at(self, *, may_linger: bool) -> float:
        """When a cycle should store it."""
        if self._notes or (self.ended and not may_linger):
            return 0.0
        if self.ended:
            return min(self._hand_back_at, self.ended[0].ended_at + _LINGER)
        return self._hand_back_at

    def changes(self, clock_offset: float) -> Changes:
        return Changes(
            outcomes=[_outcome(firing, clock_offset) for firing in self.ended],
            notes=list(self._notes.values()),
            hand_backs=[
                HandBack(firing.id, firing.job_name, firing.line) for firing in self._handed_back
            ],
        )

    def committed(self, cycle: OpenCycle, *, last_try: bool) -> None:
        """What could not be handed back gets a record, unless it is worth another try."""
        for firing in self.ended:
            firing.mark_recorded()
        handed_back = self._handed_back
        self.ended, self._handed_back, self._notes = [], [], {}
        for firing in handed_back:
            if firing.id in cycle.undone:
                firing.mark_recorded()
            elif firing.id in cycle.locked and not last_try:
                self._handed_back.append(firing)
            else:
                self.ended.append(firing)
        self._hand_back_at = monotonic() + RETRY_LOCKED if self._handed_back else inf


def _outcome(firing: ClaimedFiring, clock_offset: float) -> Outcome:
    began_at = firing.began_at
    started_us = None if began_at is None else int((began_at + clock_offset) * MICROSECONDS)
    ended_us = int((firing.ended_at + clock_offset) * MICROSECONDS)
    return Outcome(
        firing.id,
        firing.job_name,
        firing.claim.action,
        firing.status,
        firing.error,
        firing.detail,
        firing.claim.due_at,
        started_us,
        ended_us,
        firing.warnings,
        firing.claim.occurrence,
        firing.claim.allowed is not None,
    )
