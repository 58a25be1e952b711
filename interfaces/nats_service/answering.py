"""Answering a batch of requests with one transaction."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from http import HTTPStatus

import psycopg

from handlers import BaseHandler
from handlers.framework.log import log
from handlers.transport.micro import Answer, Request, refusal
from interfaces.nats_service.calls import Call, NoSuchJob
from interfaces.nats_service.tokens import Token, Untrusted, read_token, verify, wrong_key
from interfaces.validation import check_tenants_job
from jobs.errors import BadInput, Explained, NotAllowed
from jobs.payload import dumps
from jobs.tenants import Tenant
from sql.store.service import Caller, Order, Refused, Result, ServiceStore

_CODES: dict[type[Explained], HTTPStatus] = {
    Untrusted: HTTPStatus.UNAUTHORIZED,
    NotAllowed: HTTPStatus.FORBIDDEN,
    NoSuchJob: HTTPStatus.NOT_FOUND,
}
# By the column that the database names in its error.
_LIMITS = {
    "max_jobs": HTTPStatus.FORBIDDEN,
    "alerts": HTTPStatus.FORBIDDEN,
    "requests": HTTPStatus.TOO_MANY_REQUESTS,
}


class IsCopy(Exception):
    """The database is a logical copy. A change made here would be lost to the original."""


class Stage(Enum):
    """Of a batch's transaction."""

    UNSENT = auto()
    SENT = auto()
    COMMITTED = auto()


@dataclass(slots=True)
class _Verified:
    request: Request
    caller: Caller
    tenant: Tenant
    call: Call | None = None
    fault: BadInput | None = None

    def order(self) -> Order:
        change = self.call.change if self.call and not self.fault else None
        return Order(self.caller, change, refused=bool(self.fault))


class Answering:
    def __init__(
        self,
        store: ServiceStore,
        handlers: Mapping[str, BaseHandler],
        service: str,
        endpoints: Mapping[str, type[Call]],
    ) -> None:
        """`endpoints` are by subject."""
        self._store, self._handlers = store, handlers
        self._service, self._endpoints = service, endpoints
        self.stage = Stage.UNSENT  # of the latest batch

    def answers(self, batch: list[Request], most_bytes: int) -> Iterator[dict[Request, Answer]]:
        """Each as soon as it is known. One that met a lock is left out, and changed nothing."""
        self.stage = Stage.UNSENT
        untrusted: dict[Request, Answer] = {}
        verified = self._verified(batch, untrusted)
        yield untrusted
        if not verified:
            return
        self._read(verified)
        self.stage = Stage.SENT
        results = self._store.carry_out([each.order() for each in verified])
        self.stage = Stage.COMMITTED
        settled, reading = {}, []
        for each, result in zip(verified, results, strict=True):
            if result.refused is Refused.LOCKED:
                continue
            if result.refused or each.fault or each.order().change:
                settled[each.request] = self._answer(each, result, most_bytes)
            else:
                reading.append((each, result))
        yield settled
        for each, result in reading:
            yield {each.request: self._answer(each, result, most_bytes)}

    def _verified(self, batch: list[Request], untrusted: dict[Request, Answer]) -> list[_Verified]:
        tokens: dict[Request, Token] = {}
        for request in batch:
            try:
                tokens[request] = read_token(request.head)
            except Untrusted as reason:
                untrusted[request] = _refusal(reason)
        if not tokens:
            return []
        # For each batch, so that a key that was replaced opens nothing more.
        keys = self._store.keys(list({token.tenant for token in tokens.values()}))
        if keys.is_copy:
            raise IsCopy
        verified = []
        for request, token in tokens.items():
            try:
                caller = verify(token, request, keys.by_tenant, self._service, keys.now)
                tenant = Tenant(caller.tenant, keys.by_tenant[caller.tenant].allow)
                verified.append(_Verified(request, caller, tenant))
            except Untrusted as reason:
                untrusted[request] = _refusal(reason)
        return verified

    def _read(self, verified: list[_Verified]) -> None:
        for each in verified:
            try:
                each.call = self._endpoints[each.request.subject](each.caller, each.request.body)
            except BadInput as fault:
                each.fault = fault
                continue
            if draft := each.call.change and each.call.change.draft:
                check_tenants_job(draft, each.tenant, self._handlers)
                forbidden = [fault for fault in draft.faults if isinstance(fault, NotAllowed)]
                each.fault = next(iter(forbidden or draft.faults), None)

    def _answer(self, each: _Verified, result: Result, most_bytes: int) -> Answer:
        if result.refused:
            return _refusal_by_database(result, each)
        if each.fault:
            return _refusal(each.fault)
        assert each.call
        try:
            return Answer(dumps(each.call.reply(self._store, result, most_bytes)).encode())
        except BadInput as fault:
            return _refusal(fault)
        except psycopg.OperationalError:
            raise
        except Exception as error:
            return failure(error)


def failure(error: Exception) -> Answer:
    """For a request that could not be dealt with, although the database is there."""
    if isinstance(error, psycopg.DataError):
        return refusal(HTTPStatus.BAD_REQUEST, "the database cannot hold the request's text")
    log.error("a request over NATS failed", exc_info=error)
    return refusal(HTTPStatus.SERVICE_UNAVAILABLE, "the request failed; see the daemon's log")


def _refusal(reason: Explained) -> Answer:
    code = _CODES.get(type(reason), HTTPStatus.BAD_REQUEST)
    return refusal(code, str(reason), reason.field or None)


def _refusal_by_database(result: Result, each: _Verified) -> Answer:
    text = str(Explained(result.problem, result.remedy))
    if result.field in _LIMITS:
        return refusal(_LIMITS[result.field], text)
    change = each.order().change
    match result.refused:
        case Refused.CARRIED_OUT_BEFORE | Refused.REFUSED_BEFORE:
            text = f"jti: the request with this token was {result.refused.value}"
            return refusal(HTTPStatus.CONFLICT, text, "jti")
        case Refused.NO_SUCH_TENANT:
            return _refusal(wrong_key())
        case Refused.NO_SUCH_JOB if change:
            return _refusal(NoSuchJob(change.name))
        case Refused.CONFLICT if change:
            return refusal(
                HTTPStatus.CONFLICT, text, "name" if change.if_version is None else "if_version"
            )
    return refusal(HTTPStatus.BAD_REQUEST, text, result.field or None)
