"""Following the history as it is written."""

from sql.store.firings import FiringFilter, FiringRecord, FiringStore

# How far below the newest id it starts to look for records that are yet to be committed.
_LOOK_BACK = 10_000
# When the ids leap, how many of those below the newest it waits for.
_MOST_NEW_IDS = 100_000
# Most stay unknown for good, and each is looked up at every step.
_MOST_UNKNOWN = 10_000


class Follower:
    """Finds each record when it has ended, and again if a true outcome replaces an `unknown`.

    Ids neither appear nor end in order.
    """

    def __init__(self, firings: FiringStore, only: FiringFilter) -> None:
        self._only = only
        self._after = max(0, firings.newest_id() - _LOOK_BACK)
        # Each id that may yet end. If it has no record, a transaction below this may be writing it.
        self._awaited: dict[int, int] = {}
        self._unknown: list[int] = []  # those that were given as such, the latest last
        self.step(firings, records=False)

    def step(self, firings: FiringStore, *, records: bool = True) -> list[FiringRecord]:
        """The records that have ended or been corrected since the last step."""
        corrected = firings.known_outcomes(self._unknown) if self._unknown else []
        news = firings.news(
            self._only, after=self._after, awaited=list(self._awaited), records=records
        )
        newest = max([self._after, *news.ended, *news.unfinished])
        new_ids = range(max(self._after, newest - _MOST_NEW_IDS) + 1, newest + 1)
        self._awaited = {
            id: transaction
            for id, transaction in self._awaited.items()
            if transaction > news.oldest_transaction
        }
        self._awaited |= dict.fromkeys([*new_ids, *news.unfinished], news.next_transaction + 1)
        for id in news.ended:
            self._awaited.pop(id, None)
        self._after = newest
        known = {firing.id for firing in corrected}
        self._unknown = [id for id in self._unknown if id not in known]
        self._watch_unknown(news.firings)
        return corrected + news.firings

    def catch_up(self, earlier: list[FiringRecord]) -> list[FiringRecord]:
        """Those of these records that had ended before the last step. Later steps give the rest."""
        passed = [f for f in earlier if f.id <= self._after and f.id not in self._awaited]
        self._watch_unknown(passed)
        return passed

    def _watch_unknown(self, given: list[FiringRecord]) -> None:
        self._unknown += [firing.id for firing in given if firing.status == "unknown"]
        del self._unknown[:-_MOST_UNKNOWN]
