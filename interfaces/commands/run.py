"""`scheduler run`: the daemon, with its local servers, its listener and its service manager."""

import logging
import os
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, NoReturn

from handlers.framework.log import log, start_logging
from interfaces.commands.command import Args, Commands, add_command, add_setting, environment
from jobs.errors import BadInput
from scheduler import Daemon, Settings, leave

if TYPE_CHECKING:
    from interfaces.host.local import Servers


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
    add_setting(parser, "--listen", "[HOST:]PORT", "serve /metrics and /healthz; default off")
    add_setting(parser, "--log-format", "text|json", "default text")


def run(args: Args) -> NoReturn:
    # Imported here, to keep them out of every other command's start-up.
    from interfaces.host import local, systemd
    from interfaces.web import listener, metrics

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
                raise BadInput("--local starts a NATS of its own; leave --nats out")
            # Room for the workers, their spares for other databases, and people.
            servers = stack.enter_context(local.serve(folder, 2 * settings.workers + 50))
            settings = Settings.read(env | servers.variables)
            log.info("local servers are up; other commands reach them with --local %s", folder)
        daemon = Daemon(settings)
        if servers:
            daemon.on_turn.append(lambda: _stop_without(servers, daemon))
        if http:
            watcher = metrics.Metrics(daemon)
            http.start({"/metrics": watcher.scrape, "/healthz": watcher.health})
        notifier = systemd.Notifier(daemon, manager) if manager else None
        if notifier:
            daemon.on_turn.append(notifier.turn)
        code = daemon.run()
        if notifier:
            notifier.turn()  # an idle daemon stops between two turns
        logging.disable()  # that the local servers now go away is no outage
    leave(code)


def _stop_without(servers: "Servers", daemon: Daemon) -> None:
    """Nobody else would start a local server again, so waiting for it would never end."""
    if not daemon.exit_code and (death := servers.death()):
        log.critical("%s", death)
        daemon.exit_code = 1
        os.kill(os.getpid(), signal.SIGTERM)
