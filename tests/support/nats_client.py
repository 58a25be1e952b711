"""A small blocking NATS client. It shares no code with the daemon's, so it sees what was sent."""

import json
import socket
import threading
from contextlib import suppress
from itertools import count
from queue import SimpleQueue
from typing import NamedTuple
from uuid import uuid4


class Message(NamedTuple):
    subject: str
    reply: str
    headers: dict
    body: bytes


class NatsClient:
    """One connection to a tests.support.servers.Nats, never remade. Use it in a `with` block."""

    def __init__(self, server, user=None, password=None):
        self.socket = socket.create_connection(("127.0.0.1", server.port))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.writing = threading.Lock()
        self.callbacks, self.ids, self.pongs = {}, count(), SimpleQueue()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()
        options = {"verbose": False, "headers": True, "no_responders": True, "protocol": 1}
        self._write(f"CONNECT {json.dumps(options | {'user': user, 'pass': password})}")
        self.flush()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.reader.join()
        self.socket.close()

    def flush(self):
        """Returns once all that the server had for this client has arrived."""
        self._write("PING")
        assert (answer := self.pongs.get(timeout=30)) == "PONG", answer

    def publish(self, subject, body=b"", headers=None, reply=""):
        if not headers:
            return self._write(f"PUB {subject} {reply} {len(body)}", body)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = f"NATS/1.0\r\n{lines}\r\n".encode(errors="surrogateescape")
        self.publish_raw(subject, head, body, reply)

    def publish_raw(self, subject, head, body=b"", reply=""):
        """`head` is the whole block of headers."""
        self._write(f"HPUB {subject} {reply} {len(head)} {len(head + body)}", head + body)

    def subscribe(self, subject):
        """A list that grows as messages arrive."""
        return self.respond(subject, None)

    def respond(self, subject, body=b"", headers=None):
        """As `subscribe`, and answers each request. `body` may be a function of the message.

        A body of None is no answer.
        """
        seen = []

        def answer(message):
            seen.append(message)
            reply = body(message) if callable(body) else body
            if reply is not None and message.reply:
                self.publish(message.reply, reply, headers)

        self._listen(subject, answer)
        self.flush()
        return seen

    def request(self, subject, body=b"", headers=None, answers=1):
        """The first `answers` replies."""
        inbox, replies = f"_INBOX.{uuid4().hex}", SimpleQueue()
        sid = self._listen(inbox, replies.put)
        self.publish(subject, body, headers, inbox)
        found = [replies.get(timeout=30) for _ in range(answers)]
        self._write(f"UNSUB {sid}")
        return found

    def jetstream(self, call, **arguments):
        answer = json.loads(self.request(f"$JS.API.{call}", json.dumps(arguments).encode())[0].body)
        assert "error" not in answer, answer
        return answer

    def make_stream(self, name, *subjects, **config):
        """`config` is JetStream's own, such as max_msgs, or duplicate_window in nanoseconds."""
        self.jetstream(f"STREAM.CREATE.{name}", name=name, subjects=subjects, **config)

    def read_stream(self, name):
        """Yields every message that the stream holds, oldest first."""
        config = {"ack_policy": "none", "inactive_threshold": 60 * 10**9}
        consumer = self.jetstream(f"CONSUMER.CREATE.{name}", stream_name=name, config=config)
        pull, left = f"$JS.API.CONSUMER.MSG.NEXT.{name}.{consumer['name']}", consumer["num_pending"]
        while batch := min(left, 1000):
            yield from self.request(pull, b"%d" % batch, answers=batch)
            left -= batch

    def _listen(self, subject, callback):
        sid = str(next(self.ids))
        self.callbacks[sid] = callback
        self._write(f"SUB {subject} {sid}")
        return sid

    def _write(self, line, *data):
        with self.writing:
            self.socket.sendall(b"\r\n".join((line.encode(errors="surrogateescape"), *data, b"")))

    def _read(self):
        with suppress(OSError), self.socket.makefile("rb") as stream:
            while line := stream.readline().decode().strip():
                verb, *words = line.split()
                if verb == "PING":
                    self._write("PONG")
                elif verb in ("PONG", "-ERR"):
                    self.pongs.put(line)
                elif verb in ("MSG", "HMSG"):
                    data = stream.read(int(words.pop()) + 2)[:-2]
                    size = int(words.pop()) if verb == "HMSG" else 0
                    lines = data[:size].decode().split("\r\n")[1:-2]
                    headers = {k: v.strip() for k, v in (h.split(":", 1) for h in lines)}
                    subject, sid, *reply = words
                    self.callbacks[sid](Message(subject, "".join(reply), headers, data[size:]))
        self.pongs.put("the connection is closed")
