"""Prometheus's text format."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Sample(NamedTuple):
    labels: Mapping[str, str]
    value: float
    suffix: str = ""


def gauge(name: str, help: str, value: float) -> str:
    return family(name, "gauge", help, [Sample({}, value)])


def gauges(name: str, help: str, label: str, values: Mapping[str, float]) -> str:
    return family(name, "gauge", help, [Sample({label: key}, v) for key, v in values.items()])


def family(name: str, kind: str, help: str, samples: Iterable[Sample]) -> str:
    lines = [f"# HELP scheduler_{name} {help}", f"# TYPE scheduler_{name} {kind}"]
    for sample in samples:
        pairs = ",".join(f'{label}="{_escape(text)}"' for label, text in sample.labels.items())
        labels = f"{{{pairs}}}" if pairs else ""
        value = int(sample.value) if isinstance(sample.value, bool) else sample.value
        lines.append(f"scheduler_{name}{sample.suffix}{labels} {value}")
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
