"""`run --serve-nats`: tenants manage their jobs over NATS, and hear of their firings."""

import re
from collections.abc import Sequence
from queue import SimpleQueue

from handlers import Context
from handlers.framework.status import LoopStatus, Observer, Phase
from handlers.framework.threads import spawn
from handlers.transport import nats_settings
from handlers.transport.discovery import Discovery
from handlers.transport.micro import MicroService, Request
from interfaces.nats_service.answering import Answering
from interfaces.nats_service.calls import ENDPOINTS
from interfaces.nats_service.events import events
from interfaces.nats_service.tokens import claimed_tenant
from interfaces.nats_service.turns import Turns
from interfaces.nats_service.worker import Worker
from jobs.errors import BadInput
from scheduler import VERSION, Daemon
from sql.store.cycle import Outcome
from sql.store.service import ServiceStore

_NAME = re.compile(r"[A-Za-z0-9_-]{1,200}")
_DESCRIPTION = "Cron for PostgreSQL and NATS"
_LAST_WORDS = 2.0


class NatsService(Observer):
    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self._name = daemon, daemon.settings.service_name
        if not nats_settings.servers(daemon.settings.env):
            raise BadInput("--serve-nats needs NATS", "give --nats or NATS_URL")
        if not _NAME.fullmatch(self._name):
            raise BadInput(
                "with --serve-nats it is one word of a subject",
                "use up to 200 of A-Z, a-z, 0-9, _ and -",
                field="SCHEDULER_SERVICE_NAME",
            )
        self._prefix = f"{self._name}.v1."
        self._endpoints = {self._prefix + name: call for name, call in ENDPOINTS.items()}
        self._phase = Phase.RUNNING

    def open(self, context: Context) -> None:
        # An endpoint's name may have no dot.
        names = {self._prefix + each: each.replace(".", "_") for each in ENDPOINTS}
        discovery = Discovery(self._name, context.daemon, VERSION, _DESCRIPTION, names)
        inbox: SimpleQueue[Request] = SimpleQueue()
        self._micro = MicroService(context, discovery, claimed_tenant, inbox.put)
        url, turns = context.settings.database_url, Turns(self._endpoints)
        self._worker = Worker(url, self._micro, inbox, turns, self._answering, self.stored)
        spawn("service", self._worker.run)

    def turned(self, status: LoopStatus) -> None:
        self._worker.database_is_up = status.connected
        if status.phase is not self._phase:
            self._phase = status.phase
            self._micro.stand_aside("it is stopping", applies=True)

    def stored(self, outcomes: Sequence[Outcome]) -> None:
        self._micro.publish(events(self._prefix, outcomes))

    def finish(self) -> None:
        """Give the last replies and events a moment to leave."""
        self._micro.flush(_LAST_WORDS)

    def _answering(self, store: ServiceStore) -> Answering:
        return Answering(store, self._daemon.handlers, self._name, self._endpoints)
