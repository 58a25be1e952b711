"""`make demo`: local servers in the folder named, a daemon, its jobs and three services."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from interfaces.host.local import find
from jobs.errors import BadInput

EXAMPLES = Path(__file__).parent
SCHEDULER = [sys.executable, "-m", "interfaces"]
REFUSED = "reporting.retired_report"
JOBS = [
    "ores.mq.metrics_scrape",
    "orders.reconcile",
    "compute.v1.reap.stale_results",
    "reporting.daily_risk",
    REFUSED,
]
REPORTS = """[reports]
pipeline = { schedule = "@every 20s" }
forecast = { schedule = "0 6 * * mon-fry", timezone = "Europe/Berlin" }
"""


def demo(folder, stack):
    # Nothing that is set up for real servers may reach the demo.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SCHEDULER_", "NATS_", "PG"))}
    env["SCHEDULER_LOCAL"] = str(folder)

    def start(*command, **options):
        process = stack.enter_context(subprocess.Popen(command, env=env, text=True, **options))
        stack.callback(process.wait)  # after Ctrl-C, Popen itself waits only a quarter of a second
        stack.callback(process.terminate)
        return process

    def scheduler(*args):
        done = subprocess.run([*SCHEDULER, *args], env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    with suppress(BadInput):
        find(folder)
        sys.exit(f"a demo already runs in {folder}")
    daemon = start(*SCHEDULER, "run", "--serve-nats")
    while "NATS_URL" not in env:
        if daemon.poll() is not None:
            return daemon.returncode
        time.sleep(0.05)
        with suppress(BadInput):
            env["NATS_URL"] = find(folder)["NATS_URL"]

    key = folder / "reporting.key"
    key.write_text(scheduler("receiver-key", "reporting"))
    for arguments in ([EXAMPLES / "receiver.py", key], [EXAMPLES / "alert_listener.py"]):
        service = start(sys.executable, *arguments, stdout=subprocess.PIPE)
        print(service.stdout.readline(), end="", flush=True)  # it listens
        start("cat", stdin=service.stdout)
    scheduler("queue", "create", "orders")
    # An earlier demo's alert has told of the trouble already, and would not repeat itself.
    scheduler("remove", "ops.alert", "--if-exists")
    for name in ("jobs.toml", "demo.toml"):
        scheduler("apply", EXAMPLES / name)
    reports = folder / "reports"
    reports.mkdir(exist_ok=True)
    (reports / "receiver.key").write_text(scheduler("receiver-key", "reports"))
    (reports / "sales.key").write_text(scheduler("tenant", "key", "sales"))
    (reports / "sales.toml").write_text(REPORTS)
    start(sys.executable, EXAMPLES / "reporting.py", reports)
    # Once now, rather than wait for the top of the minute.
    for job in JOBS:
        scheduler("fire", job)
    command = os.path.relpath(Path(sys.executable).with_name("scheduler"))
    print(
        f"\nThe jobs go on firing. The receiver refuses {REFUSED} on purpose,\n"
        "which sets off the alert ops.alert.\n"
        f"A reporting service keeps a trigger for each report in {reports}/sales.toml:\n"
        "mend the typo there, and save.\n"
        f"In another terminal, try: {command} status --watch --local {folder}\n"
        "Ctrl-C stops everything.\n",
        flush=True,
    )
    return daemon.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        sys.exit(demo(Path(sys.argv[1]), stack))
