"""The thread that does the service's work in the database, on a connection of its own."""

from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic

import psycopg

import sql
from handlers.framework.log import Outage
from handlers.transport.micro import STALLED_AFTER, Answer, MicroService, Request, refusal
from interfaces.nats_service.answering import Answering, IsCopy, Stage, failure
from interfaces.nats_service.turns import Turns
from sql.client import Client
from sql.store.cycle import Outcome
from sql.store.service import ServiceStore

# Each request is a subtransaction, and more than 64 of those slow the server's other sessions.
_BATCH, _BATCH_BYTES = 60, 1 << 20
# By then its caller may have given up, and would not hear of a change.
_LONGEST_WAIT = 3.0
_RETRY_AFTER, _LONGEST_RETRYING = 0.005, 1.0
_RECONNECT_AFTER, _ASK_THE_LOOP_EVERY = 0.25, 0.02
_LOOK_AROUND_EVERY = 1.0
_ANNOUNCED_AT_A_TIME = 1000

_UNAVAILABLE = refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the database is unavailable")
_IN_DOUBT = refusal(
    HTTPStatus.SERVICE_UNAVAILABLE,
    "the database was lost, perhaps after the commit; send the request again with the same token",
)
_COPY = refusal(HTTPStatus.SERVICE_UNAVAILABLE, "this daemon's database is a copy")
_TOO_LATE = refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the request has waited too long")
_LOCKED = refusal(HTTPStatus.CONFLICT, "an open transaction holds the job or its tenant")


class Worker:
    """Other threads put requests in its inbox, and set `database_is_up`. The rest is its own."""

    def __init__(
        self,
        url: str,
        micro: MicroService,
        inbox: SimpleQueue[Request],
        turns: Turns,
        answering: Callable[[ServiceStore], Answering],
        announce: Callable[[list[Outcome]], None],
    ) -> None:
        self._url, self._micro, self._inbox, self._turns = url, micro, inbox, turns
        self._answering, self._announce = answering, announce
        self.database_is_up = False  # as the loop has found it, with a schema that is current
        self._outage = Outage("the database, for the NATS service,")
        self._to_retry: list[Request] = []
        self._retry_at = inf
        self._alone: deque[Request] = deque()  # one of these has failed their batch

    def run(self) -> None:
        while True:
            try:
                if self.database_is_up:
                    with closing(sql.connect(self._url, "scheduler service")) as conn:
                        self._serve(ServiceStore(Client(conn), STALLED_AFTER))
                    continue
            except psycopg.Error as error:
                self._outage.began(str(error))
            until = monotonic() + (_RECONNECT_AFTER if self.database_is_up else _ASK_THE_LOOP_EVERY)
            while monotonic() < until:
                self._refuse(self._next_batch(until), _UNAVAILABLE)

    def _serve(self, store: ServiceStore) -> None:
        """Returns when a connection that had worked is lost, to be made again at once."""
        answering = self._answering(store)
        self._look_around(store)
        self._outage.ended()
        with suppress(psycopg.OperationalError):
            while True:
                until = monotonic() + _LOOK_AROUND_EVERY
                while monotonic() < until:
                    if batch := self._next_batch(until):
                        self._answer(answering, batch)
                self._look_around(store)

    def _look_around(self, store: ServiceStore) -> None:
        is_copy = store.keys([]).is_copy
        self._micro.stand_aside("its database is a copy", applies=is_copy)
        while not is_copy and (ended := store.take_unannounced(_ANNOUNCED_AT_A_TIME)):
            self._announce(ended)

    def _next_batch(self, until: float) -> list[Request]:
        """Empty if none comes by then."""
        if self._alone:
            return [self._alone.popleft()]
        if monotonic() >= self._retry_at:
            for request in self._to_retry:
                self._turns.add(request)
            self._to_retry, self._retry_at = [], inf
        timeout = max(0, min(until, self._retry_at) - monotonic())
        with suppress(Empty):
            while True:  # no more come than the backlog may hold
                self._turns.add(self._inbox.get(block=not self._turns, timeout=timeout))
        self._refuse(list(self._turns.take_older(monotonic() - _LONGEST_WAIT)), _TOO_LATE)
        return self._turns.take(_BATCH, _BATCH_BYTES)

    def _answer(self, answering: Answering, batch: list[Request]) -> None:
        left = batch
        try:
            for answers in answering.answers(batch, self._micro.max_payload):
                self._micro.answer(answers)
                left = [request for request in left if request not in answers]
        except IsCopy:
            self._refuse(left, _COPY)
        except psycopg.errors.LockNotAvailable:  # on the tokens, so the whole batch was undone
            self._try_later(left, _UNAVAILABLE)
        except psycopg.OperationalError:
            if answering.stage is Stage.UNSENT:
                self._try_later(left, _UNAVAILABLE)
            else:
                self._refuse(left, _IN_DOUBT if answering.stage is Stage.SENT else _UNAVAILABLE)
            raise
        except Exception as error:  # whatever one request holds, the others go on
            if len(left) > 1:
                self._alone += left
            else:
                self._refuse(left, failure(error))
        else:
            self._try_later(left, _LOCKED)

    def _try_later(self, requests: list[Request], last_answer: Answer) -> None:
        now = monotonic()
        for request in requests:
            if now - request.received_at > _LONGEST_RETRYING:
                self._refuse([request], last_answer)
            else:
                self._to_retry.append(request)
                self._retry_at = min(self._retry_at, now + _RETRY_AFTER)

    def _refuse(self, requests: list[Request], answer: Answer) -> None:
        if requests:
            self._micro.answer(dict.fromkeys(requests, answer))
