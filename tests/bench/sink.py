"""Counts NATS messages and acknowledges requests, in a process of its own.

It speaks the protocol itself, so that it takes little of the cores that it shares with the daemon.
"""

import multiprocessing
import socket
import time

SUBJECT = "bench.sink"


class Sink:
    def __init__(self, nats, subject=SUBJECT, seconds_each=0):
        self.seen = multiprocessing.Array("d", 3, lock=False)
        ready = multiprocessing.Event()
        arguments = nats.port, subject, seconds_each, self.seen, ready
        self.process = multiprocessing.Process(target=_serve, args=arguments)
        self.process.start()
        assert ready.wait(30)

    def close(self):
        self.process.kill()
        self.process.join()

    def reset(self):
        self.seen[:] = 0, 0, 0

    def busy_seconds(self):
        """What `seconds_each` has added up to."""
        return self.seen[2]

    def effects(self):
        """How many messages came, and when the last one did."""
        return int(self.seen[0]), self.seen[1]


def _serve(port, subject, seconds_each, seen, ready):
    server = socket.create_connection(("127.0.0.1", port))
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.sendall(b'CONNECT {"verbose":false,"headers":true}\r\n')
    server.sendall(f"SUB {subject} 1\r\nPING\r\n".encode())
    data = b""
    while chunk := server.recv(1 << 20):
        data, at, count, answers = data + chunk, 0, 0, []
        while (end := data.find(b"\r\n", at)) >= 0:
            words = data[at:end].split()
            if words[0] in (b"MSG", b"HMSG"):
                end += int(words[-1]) + 2
                if end + 2 > len(data):
                    break
                count += 1
                if words[3].startswith(b"_INBOX"):
                    answers.append(b"PUB %s 2\r\n{}\r\n" % words[3])
                if seconds_each:
                    began = time.time()
                    time.sleep(seconds_each)
                    server.sendall(answers.pop())
                    seen[2] += time.time() - began
            elif words[0] == b"PING":
                answers.append(b"PONG\r\n")
            elif words[0] == b"PONG":
                ready.set()
            at = end + 2
        data = data[at:]
        server.sendall(b"".join(answers))
        if count:
            seen[1] = time.time()
            seen[0] += count
