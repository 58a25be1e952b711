"""The main thread's watch over firings: time limits, cancellations, and news of those at work."""

from collections.abc import Callable, Mapping
from math import inf
from time import monotonic

from handlers.framework.firing import IN_FLIGHT, QUEUED, RECORDED, ClaimedFiring
from jobs.text import storable
from sql.store.cycle import Note

TICK = 0.02  # how often it looks while there are firings
# A firing that finds no worker in a tenth of a second is handed back.
QUEUE_LIMIT = 0.1 - TICK
_LOOK_AGAIN = 0.25
# A shorter firing is not worth a write for its progress.
_WORTH_A_NOTE = 0.2
# Later progress is told for all firings together, so however much there is, it takes one cycle.
_PROGRESS_EVERY = 1.0


class Watch:
    def __init__(self, tell_loop: Callable[[Note], None]) -> None:
        self._tell_loop = tell_loop
        # Each firing that is not yet recorded, and when to look at it next.
        self._look_at: dict[ClaimedFiring, float] = {}
        self._cancelled_at: dict[ClaimedFiring, float] = {}
        self._last_note: dict[ClaimedFiring, Note] = {}
        self._tick_at = inf
        self._progress_at = 0.0

    def add(self, firings: list[ClaimedFiring]) -> None:
        now = monotonic()
        self._look_at.update(dict.fromkeys(firings, now))
        self._tick_at = min(self._tick_at, now + TICK)

    def in_flight(self) -> list[ClaimedFiring]:
        return [firing for firing in self._look_at if firing.state in IN_FLIGHT]

    def unrecorded(self) -> list[ClaimedFiring]:
        return [firing for firing in self._look_at if firing.state is not RECORDED]

    def tick(self) -> float:
        """Look at the firings whose turn it is. Returns when to call it again."""
        now = monotonic()
        if now >= self._tick_at:
            for firing in [firing for firing, at in self._look_at.items() if at <= now]:
                self._look(firing, now)
            if now >= self._progress_at:
                self._progress_at = now + _PROGRESS_EVERY
                for firing in self._last_note:
                    self._note(firing, now)
            self._tick_at = now + TICK if self._look_at else inf
        return self._tick_at

    def cancel_for_operators(self, operators: Mapping[int, str]) -> None:
        for firing in self.in_flight():
            if firing.id in operators:
                self._cancel(firing, f"operator {operators[firing.id]}")

    def cancel_all(self, by: str) -> None:
        for firing in self.in_flight():
            self._cancel(firing, by)

    def give_up(self) -> None:
        for firing in self.in_flight():
            firing.end("unknown", _unconfirmed(firing))

    def _cancel(self, firing: ClaimedFiring, by: str) -> None:
        if firing not in self._cancelled_at:
            self._look_at[firing] = self._cancelled_at[firing] = monotonic()
            firing.cancel(by)

    def _look(self, firing: ClaimedFiring, now: float) -> None:
        state = firing.state
        if state is RECORDED:
            del self._look_at[firing]
            self._cancelled_at.pop(firing, None)
            self._last_note.pop(firing, None)
        elif state is QUEUED:
            if now - firing.since > QUEUE_LIMIT:
                firing.hand_back("skipped", "no worker was free in time")
        elif state in IN_FLIGHT:
            self._keep_time(firing, now)
            last = self._last_note.get(firing)
            if not last or (not last.error and self._is_unconfirmed(firing, now)):
                self._note(firing, now)
        else:
            self._look_at[firing] = now + _LOOK_AGAIN

    def _keep_time(self, firing: ClaimedFiring, now: float) -> None:
        firing.withdraw_if_stale(now)
        self._look_at[firing] = now + _LOOK_AGAIN
        timeout_at = firing.since + firing.claim.timeout
        if now >= timeout_at:
            self._cancel(firing, "timeout")
        elif timeout_at < now + _LOOK_AGAIN:
            self._look_at[firing] = timeout_at

    def _is_unconfirmed(self, firing: ClaimedFiring, now: float) -> bool:
        return now - self._cancelled_at.get(firing, inf) >= firing.claim.confirms_within

    def _note(self, firing: ClaimedFiring, now: float) -> None:
        detail = error = None
        if now - firing.since > _WORTH_A_NOTE:
            backend = f"backend pid {firing.backend_pid}" if firing.backend_pid else ""
            detail = storable("\n".join(filter(None, [backend, firing.progress]))) or None
        if self._is_unconfirmed(firing, now):
            error = _unconfirmed(firing)
        if (detail or error or firing in self._last_note) and firing.state in IN_FLIGHT:
            note = Note(firing.id, firing.job_name, detail, error)
            if note != self._last_note.get(firing):
                self._last_note[firing] = note
                self._tell_loop(note)


def _unconfirmed(firing: ClaimedFiring) -> str:
    return f"cancelled by {firing.cancelled}, and not seen to stop"
