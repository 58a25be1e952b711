"""Telling systemd that the daemon is ready, alive or stopping: the sd_notify protocol."""

import socket
from contextlib import suppress
from time import monotonic

from handlers.framework.status import LoopStatus, Observer, Phase

_FEED_EVERY = 0.5


class Notifier(Observer):
    """The loop itself calls `turned`, so a loop that hangs starves the watchdog."""

    def __init__(self, address: str) -> None:
        self.address = "\0" + address[1:] if address.startswith("@") else address
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self.told = ""
        self.feed_at = 0.0

    def turned(self, status: LoopStatus) -> None:
        if status.phase is not Phase.RUNNING:
            state = "STOPPING=1\nSTATUS=stopping: waiting for firings in flight"
        elif status.connected:
            state = "READY=1\nSTATUS=running"
        else:
            state = "STATUS=waiting for the database"
        if state != self.told and self._send(state):
            self.told = state
        if (now := monotonic()) >= self.feed_at:
            self.feed_at = now + _FEED_EVERY
            self._send("WATCHDOG=1")

    def _send(self, message: str) -> bool:
        """A manager that is busy or gone must not stop the loop; the next turn tries again."""
        with suppress(OSError):
            return bool(self.socket.sendto(message.encode(), self.address))
        return False
