"""The requests that wait, in a line for each sender, so that none is starved by another's."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from handlers.transport.micro import Request
from interfaces.nats_service.calls import TURN, Call


class Turns:
    def __init__(self, endpoints: Mapping[str, type[Call]]) -> None:
        """`endpoints` are by subject."""
        self._endpoints = endpoints
        self._lines: dict[str, deque[Request]] = {}  # the first is the next to be served

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, request: Request) -> None:
        self._lines.setdefault(request.sender, deque()).append(request)

    def take_older(self, received_at: float) -> Iterator[Request]:
        """From the front of each line."""
        for sender, line in list(self._lines.items()):
            while line and line[0].received_at < received_at:
                yield line.popleft()
            if not line:
                del self._lines[sender]

    def take(self, most: int, most_bytes: int) -> list[Request]:
        """One from each line, round and round, until each sender has had its turn."""
        batch: list[Request] = []
        size, spent = 0, Counter[str]()
        served: dict[str, deque[Request]] = {}
        while self._lines and len(batch) < most and size < most_bytes:
            sender = next(iter(self._lines))
            line = self._lines.pop(sender)
            batch.append(request := line.popleft())
            size += request.size
            spent[sender] += self._endpoints[request.subject].COST
            if line:
                (self._lines if spent[sender] < TURN else served)[sender] = line
        self._lines |= served
        return batch
