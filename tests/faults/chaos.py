"""The soak's faults. Each strikes, lasts a moment, and is mended before the next."""

import signal
from contextlib import contextmanager
from math import inf
from time import sleep

from tests.faults.excuses import Outage
from tests.faults.harm import CLAIM, frozen, limit_connections, promote, terminate_backends
from tests.faults.workload import TENANTS, role_of


class Chaos:
    def __init__(self, site, random, excuses):
        self.site, self.random, self.excuses = site, random, excuses
        self.deck = []

    def strike(self):
        """Inject the next fault, and return its name. Each kind comes once in a round."""
        if not self.deck:
            self.deck = self.random.sample(FAULTS, len(FAULTS))
        fault = self.deck.pop()
        # The jobs are due on the second, so that is when most is at stake.
        sleep((self.random.uniform(-0.02, 0.2) - self.site.postgres.now()) % 1)
        fault(self)
        return fault.__name__.replace("_", " ")

    def kill_daemon(self):
        self.excuses.silenced.append(self.site.postgres.now())
        self._replace(lambda daemon: daemon.process.kill())

    def stop_daemon(self):
        def stop(daemon):
            assert daemon.stop() == 0, daemon.log[-5000:]

        self._replace(stop)

    def freeze_daemon(self):
        daemon = self.random.choice(self.site.daemons)
        self.excuses.silenced.append(self.site.postgres.now())
        # However long it hangs, it loses its locks within the silence.
        with self._outage(longest=self.site.silence), frozen(daemon.process.pid):
            self._last(self.site.silence * 2)

    def freeze_claim(self):
        """Its locks stay held, as they do when a daemon freezes inside a claim."""
        with self._claim(), self._outage():
            self._last(self.site.silence * 1.5)

    def lose_claim(self):
        with self._claim() as trap, self._outage():
            self.random.choice((trap.cut, trap.cut_client))()

    def terminate_backends(self):
        with self._outage():
            terminate_backends(self.site.db)
            self.site.postgres.admin(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = ANY (%s)",
                ([role_of(self.site.db, tenant) for tenant in TENANTS],),
            )

    def cut_postgres(self):
        with self._outage():
            self.site.to_postgres.cut()

    def restart_postgres(self):
        with self._outage(), self._postgres_down(signal.SIGINT):
            self._last(0.5)

    def crash_postgres(self):
        with self._outage(), self._postgres_down(signal.SIGQUIT):
            self._last(0.5)

    def standby_and_promotion(self):
        with self._outage():
            with self._postgres_down(signal.SIGINT):
                (self.site.postgres.data / "standby.signal").touch()
            self._last(1)
            promote(self.site.postgres)

    def exhaust_slots(self):
        with self._outage():
            limit_connections(self.site.db, self.random.randint(4, 8))
            terminate_backends(self.site.db)
            self._last(2)
            limit_connections(self.site.db, -1)

    def step_clock(self):
        with self._outage():
            self.site.postgres.step(self.random.choice((-2, -1, 5, 60)))

    def restart_nats(self):
        self.site.stop_nats()
        self._last(1)
        self.site.start_nats()

    def cut_nats(self):
        self.site.to_nats.cut()

    def freeze_nats(self):
        """Messages wait for a server that may only be slow, so their occurrences are delayed."""
        with self._outage(only_nats=True), frozen(self.site.nats.process.pid):
            self._last(7)

    def _last(self, at_most):
        sleep(at_most * self.random.random() ** 2)

    def _replace(self, end):
        """The first daemon is spared, so that one process's memory is seen from start to end."""
        daemons, index = self.site.daemons, self.random.choice((1, 2))
        # One that was only just started may not have its signal handlers yet.
        if "performs" in daemons[index].log:
            end(daemons[index])
        daemons[index].__exit__()
        daemons[index] = self.site.new_daemon()

    @contextmanager
    def _outage(self, only_nats=False, longest=inf):
        before = self.site.postgres.now()
        yield
        start, end = sorted((before, self.site.postgres.now()))  # the clock may have stepped back
        outages = self.excuses.nats_outages if only_nats else self.excuses.outages
        outages.append(Outage(start, min(end, start + longest)))

    @contextmanager
    def _claim(self):
        trap = self.site.to_postgres.trap(CLAIM, answer=self.random.random() < 0.5)
        assert trap.caught.wait(120), "nothing is being claimed"
        yield trap
        trap.release()

    @contextmanager
    def _postgres_down(self, how):
        self.site.db.close()
        self.site.postgres.stop(how)
        yield
        self.site.postgres.start()


FAULTS = [f for name, f in vars(Chaos).items() if name[0] != "_" and name != "strike"]
