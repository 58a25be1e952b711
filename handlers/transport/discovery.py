"""What a NATS micro service says about itself: the answers to PING, INFO and STATS."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

QUEUE_GROUP = "q"  # the one that NATS's own libraries use
_VERBS = "PING", "INFO", "STATS"
_NANOSECONDS = 10**9


@dataclass(slots=True)
class _Endpoint:
    name: str
    requests: int = 0
    errors: int = 0
    last_error: str = ""  # anyone may ask for it, so it has nothing of the request
    seconds: float = 0.0


class Discovery:
    """It belongs to the bridge's thread."""

    def __init__(
        self, name: str, id: str, version: str, description: str, endpoints: dict[str, str]
    ) -> None:
        """`endpoints` has the name of each by its subject."""
        self._identity = {"name": name, "id": id, "version": version, "metadata": {}}
        self._description = description
        self._started = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        self._suffixes = "", f".{name}", f".{name}.{id}"
        self.endpoints = {subject: _Endpoint(name) for subject, name in endpoints.items()}

    def subjects(self) -> list[str]:
        return [f"$SRV.{verb}{suffix}" for verb in _VERBS for suffix in self._suffixes]

    def count(self, subject: str, code: HTTPStatus, seconds: float) -> None:
        endpoint = self.endpoints[subject]
        endpoint.requests += 1
        endpoint.seconds += seconds
        if code is not HTTPStatus.OK:
            endpoint.errors += 1
            endpoint.last_error = f"{code.value}:{code.phrase}"

    def answer(self, subject: str) -> bytes:
        """To a request on one of `subjects`."""
        verb = subject.removeprefix("$SRV.").partition(".")[0]
        answer: dict[str, Any] = {"type": f"io.nats.micro.v1.{verb.lower()}_response"}
        if verb == "INFO":
            answer["description"] = self._description
            answer["endpoints"] = [self._described(each) for each in self.endpoints]
        elif verb == "STATS":
            answer["started"] = self._started
            answer["endpoints"] = [self._counted(each) for each in self.endpoints]
        return json.dumps(self._identity | answer).encode()

    def _described(self, subject: str) -> dict[str, Any]:
        name = self.endpoints[subject].name
        return {"name": name, "subject": subject, "queue_group": QUEUE_GROUP, "metadata": {}}

    def _counted(self, subject: str) -> dict[str, Any]:
        endpoint = self.endpoints[subject]
        took = int(endpoint.seconds * _NANOSECONDS)
        return {
            "name": endpoint.name,
            "subject": subject,
            "queue_group": QUEUE_GROUP,
            "num_requests": endpoint.requests,
            "num_errors": endpoint.errors,
            "last_error": endpoint.last_error,
            "processing_time": took,
            "data": {},  # nats-py cannot read the answer without it
            "average_processing_time": took // max(1, endpoint.requests),
        }
