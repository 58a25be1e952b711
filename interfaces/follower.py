"""Following the history as it is written."""

from sql.store.firings import FiringFilter, FiringRecord, FiringStore

# How far below the newest id it starts to look for records that are yet to be committed.
_LOOK_BACK = 10_000
# When the ids leap, how many of those below the newest it waits for.
_MOST_NEW_IDS = 100_000


class Follower:
    """Finds each record once, when it has ended. Ids neither appear nor end in order."""

    def __init__(self, firings: FiringStore, only: FiringFilter) -> None:
        self._only = only
        self._after = max(0, firings.newest_id() - _LOOK_BACK)
        # Each id that may yet end. If it has no record, a transaction below this may be writing it.
        self._awaited: dict[int, int] = {}
        self.step(firings, records=False)

    def step(self, firings: FiringStore, *, records: bool = True) -> list[FiringRecord]:
        """The records that have ended since the last step."""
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
        return news.firings

    def has_passed(self, firing: FiringRecord) -> bool:
        """Whether no later step will give this record."""
        return firing.id <= self._after and firing.id not in self._awaited
