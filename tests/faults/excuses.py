"""Which occurrences the soak's faults excuse. Instants are seconds by the database's clock."""

from math import ceil, floor
from typing import NamedTuple

# An occurrence is missed only if it is still unclaimed when the next one comes.
_INTERVAL = 1


class Outage(NamedTuple):
    start: float
    end: float


class Excuses:
    def __init__(self, silence, recovery):
        self.silence, self.recovery = silence, recovery
        self.outages = []  # of every job, in the order in which they came
        self.nats_outages = []
        self.silenced = []  # when a daemon was killed or began to hang

    def seconds(self, uses_nats=False, needs_a_place=False):
        """The occurrences that such a job may miss."""
        outages = list(self.outages)
        if uses_nats:
            outages += self.nats_outages
        if needs_a_place:
            outages += map(self._places_held, self.silenced)
        return {
            second
            for start, end in outages
            for second in range(ceil(start - _INTERVAL), floor(end + self.recovery) + 1)
        }

    def _places_held(self, since):
        """A daemon keeps its places until it is found dead. An outage starts that wait again."""
        until = since + self.silence
        for start, end in self.outages:
            if start <= until + self.recovery:
                until = max(until, end + self.silence)
        return Outage(since, until)
