"""`scheduler run`: the daemon, with its local servers, its listener and its service manager."""

import argparse
import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

from handlers.framework.log import log, start_logging
from handlers.framework.messages import Fatal
from handlers.framework.settings import Settings, read_switch
from handlers.framework.status import LoopStatus, Observer, Phase
from interfaces.commands.command import Args, Commands, add_command, add_setting, environment
from jobs.errors import BadInput
from scheduler import Daemon, leave

if TYPE_CHECKING:
    from interfaces.host.local import Servers

_CONNECTIONS_FOR_PEOPLE = 50


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        run,
        "run the daemon, until SIGTERM or Ctrl-C",
        "scheduler run --database-url postgresql:///app --nats nats://localhost --listen 9464\n"
        "scheduler run --local ~/scheduler-trial",
    )
    add_setting(parser, "--workers", "N", "statements that may run at once; default 32")
    add_setting(parser, "--drain", "TIME", "how long a stop waits for firings; default 30s")
    add_setting(parser, "--retention", "TIME", "how long firings are kept; default 30d")
    add_setting(parser, "--listen", "[HOST:]PORT", "serve the timeline, /metrics and /healthz")
    parser.add_argument(
        "--serve-nats",
        dest="SCHEDULER_SERVE_NATS",
        action="store_const",
        const="true",
        default=argparse.SUPPRESS,
        help="let tenants manage their jobs over NATS, and publish events [SCHEDULER_SERVE_NATS]",
    )
    add_setting(parser, "--log-format", "text|json", "default text")


def run(args: Args) -> NoReturn:
    # Imported here, to keep them out of every other command's start-up.
    from interfaces.host import local, systemd
    from interfaces.web import listener, metrics, timeline

    # Taken out, so that no program that a handler starts speaks for the service.
    manager = os.environ.pop("NOTIFY_SOCKET", "")
    env = environment(args)
    settings = Settings.read(env)
    start_logging(settings.log_format)
    with ExitStack() as stack:
        address = env.get("SCHEDULER_LISTEN", "").strip()
        http = listener.Listener(address) if address else None
        servers = None
        if folder := env.get("SCHEDULER_LOCAL"):
            if "NATS_URL" in args:
                raise BadInput("--local starts a NATS of its own", "leave --nats out")
            # Room for the workers, and as many again for other databases.
            connections = 2 * settings.workers + _CONNECTIONS_FOR_PEOPLE
            servers = stack.enter_context(local.serve(folder, connections))
            settings = Settings.read(env | servers.variables)
            log.info("local servers are up; other commands reach them with --local %s", folder)
        daemon = Daemon(settings)
        observers: list[Observer] = []
        if servers:
            observers.append(_LocalServersWatch(servers, daemon))
        if http:
            observers.append(counts := metrics.Metrics(daemon))
            page = timeline.TimelinePage(settings.database_url)
            http.start({"/": page.reply, "/metrics": counts.scrape, "/healthz": counts.health})
        if manager:
            observers.append(systemd.Notifier(manager))
        service = None
        if read_switch(env, "SCHEDULER_SERVE_NATS"):
            from interfaces.nats_service import NatsService

            observers.append(service := NatsService(daemon))
        code = daemon.run(observers)
        if service:
            service.finish()
        logging.disable()  # that the local servers now go away is no outage
    leave(code)


class _LocalServersWatch(Observer):
    """Nobody else would start a local server again, so waiting for it would never end."""

    def __init__(self, servers: "Servers", daemon: Daemon) -> None:
        self._servers, self._daemon = servers, daemon

    def turned(self, status: LoopStatus) -> None:
        if status.phase is Phase.RUNNING and (death := self._servers.death()):
            self._daemon.tell(Fatal(str(death)))
