"""A TCP proxy on loopback that can delay, hold and cut the connections to a test's server."""

import select
import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue


def _spawn(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def _hang_up(*ends):
    for end in ends:
        with suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)


class Trap:
    """Holds the first request that contains `text`, or with `answer` the reply to it."""

    def __init__(self, text, answer):
        self.text, self.answer = text, answer
        self.caught, self.released = threading.Event(), threading.Event()
        self.link = None

    def release(self):
        self.released.set()

    def cut(self):
        """Both sides lose the connection, and what was held never arrives."""
        _hang_up(self.link.client, self.link.server)
        self.release()

    def cut_client(self):
        """Only the client learns of it. The server still gets a held request, on release."""
        self.link.half_open = True
        _hang_up(self.link.client)

    def hold(self):
        self.caught.set()
        self.released.wait()


class Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.trap = None
        self.half_open = False


class Proxy:
    """Forwards its `port` to `target`. `delay` is in seconds, and is added in each direction.

    `rewrite` changes each chunk in either direction, and must keep its length.
    """

    def __init__(self, target, delay=0, rewrite=bytes):
        self.target, self.delay, self.rewrite = target, delay, rewrite
        self.refusing = False
        self.accepted = 0
        self.links = set()
        self._traps, self._lock = [], threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        _spawn(self._accept)
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self._listener.close()
        self.cut()
        for trap in self._traps:
            trap.release()

    def url(self, direct):
        return direct.replace(f":{self.target}", f":{self.port}")

    def trap(self, text, answer=False):
        self._traps.append(trap := Trap(text, answer))
        return trap

    def cut(self):
        for link in self.links.copy():
            _hang_up(link.client, link.server)

    def _accept(self):
        with suppress(OSError):
            while True:
                _spawn(self._serve, self._listener.accept()[0])
                self.accepted += 1

    def _serve(self, client):
        with client, socket.socket() as server:
            self.links.add(link := Link(client, server))
            if not self.refusing and not server.connect_ex(("127.0.0.1", self.target)):
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                requests = threading.Thread(
                    target=self._pump, args=(link, client, server), daemon=True
                )
                requests.start()
                self._pump(link, server, client)
                requests.join()
            self.links.discard(link)

    def _pump(self, link, source, sink):
        chunks = self._delayed(source) if self.delay else iter(lambda: source.recv(1 << 17), b"")
        with suppress(OSError):
            for chunk in chunks:
                if source is link.client:
                    self._spring(link, chunk)
                if link.trap and link.trap.answer == (source is link.server):
                    trap, link.trap = link.trap, None
                    trap.hold()
                sink.sendall(self.rewrite(chunk))
        if not link.half_open:
            _hang_up(source, sink)

    def _spring(self, link, request):
        with self._lock:
            for trap in self._traps:
                if not trap.link and not trap.released.is_set() and trap.text in request:
                    trap.link, link.trap = link, trap
                    return

    def _delayed(self, source):
        """A thread of its own reads on, so that the delay does not limit the throughput."""
        line = SimpleQueue()

        def read():
            with suppress(OSError):
                while chunk := source.recv(1 << 17):
                    line.put((time.monotonic() + self.delay, chunk))
            line.put(None)

        _spawn(read)
        for due, chunk in iter(line.get, None):
            time.sleep(max(0, due - time.monotonic()))
            yield chunk


class TlsRelay(Proxy):
    """Speaks TLS from the first byte, for a `target` that speaks none. It has no traps."""

    def __init__(self, target, context):
        super().__init__(target)
        self.context = context

    def _serve(self, client):
        """One thread for both directions: two may not share a TLS connection."""
        with (
            suppress(OSError),
            self.context.wrap_socket(client, server_side=True) as secure,
            socket.create_connection(("127.0.0.1", self.target)) as server,
        ):
            sinks = {secure: server, server: secure}
            while True:
                for source in select.select(list(sinks), [], [])[0]:
                    if not (chunk := source.recv(1 << 17)):
                        return
                    sinks[source].sendall(chunk)
