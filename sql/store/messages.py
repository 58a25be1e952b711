"""What the daemon asks of the database for a batch of messages."""

from collections.abc import Collection
from dataclasses import dataclass

from sql.session import Query, Session, deadline
from sql.steps import WhileWaiting


@dataclass(slots=True)
class QueueMessage:
    queue: str
    message_type: str
    body: str
    job_name: str
    firing_id: int
    scheduled_for: str  # ISO 8601

    @property
    def size(self) -> int:
        return len(self.message_type) + len(self.body)


def send_messages(
    session: Session, messages: Collection[QueueMessage], while_waiting: WhileWaiting
) -> list[int | None]:
    """Each one's id, or None where there is no such queue."""
    query = Query(
        "send_messages",
        queues=[message.queue for message in messages],
        message_types=[message.message_type for message in messages],
        bodies=[message.body for message in messages],
        job_names=[message.job_name for message in messages],
        firing_ids=[message.firing_id for message in messages],
        occurrences=[message.scheduled_for for message in messages],
    )
    ids: list[int | None] = session.ask(query, while_waiting)
    return ids


def receiver_keys(session: Session, receivers: Collection[str]) -> dict[str, str]:
    """Those that are new are made."""
    # Sorted, so that two daemons making the same new keys cannot deadlock.
    query = Query("receiver_keys", receivers=sorted(receivers))
    keys: dict[str, str] = session.ask(query, deadline())
    return keys
