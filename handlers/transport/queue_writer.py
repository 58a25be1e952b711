"""The way to the built-in queue."""

from time import sleep

from handlers import Context, Failed
from handlers.framework.firing import ClaimedFiring
from handlers.transport.batch_writer import BatchWriter
from sql.session import Rejected, Session
from sql.store.messages import QueueMessage, send_messages


class QueueWriter(BatchWriter[QueueMessage]):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "queue")

    def _connection(self, batch: dict[ClaimedFiring, QueueMessage]) -> Session | None:
        session = super()._connection(batch)
        if session and (due_in := max([firing.due_in for firing in batch])):
            sleep(due_in)
            if not session.is_sound():  # sending on it would make the outcomes unknown
                self._connections.give(self._use, session, reusable=False)
                return super()._connection(batch)
        return session

    def write(self, session: Session, batch: dict[ClaimedFiring, QueueMessage]) -> None:
        begun = {firing: message for firing, message in batch.items() if firing.begin()}
        if not begun:
            return
        # One statement carries them all, so it is cancelled only when all of them are.
        while_waiting = session.cancelling(lambda: all(firing.cancelled for firing in begun))
        try:
            ids = send_messages(session, begun.values(), while_waiting)
        except Rejected as error:
            by = next(iter(begun)).cancelled
            raise Failed(f"cancelled by {by}: {error}" if by else error) from None
        for (firing, message), message_id in zip(begun.items(), ids, strict=True):
            if message_id:
                firing.end("succeeded", None, f"message {message_id}")
            else:
                remedy = "create it with `scheduler queue create`"
                firing.end("failed", f"no such queue: {message.queue!r}; {remedy}")
