"""The benchmark. Prints a Markdown table; docs/speed.md explains it."""

import argparse

from tests.bench import (
    bursts,
    dump,
    features,
    neighbours,
    night,
    punctuality,
    scale,
    service,
    tenants,
    timeline,
)
from tests.bench.testbed import Testbed, hardware

PARTS = {
    "peers": bursts.against_peers,
    "release": bursts.against_release,
    "variety": bursts.variety,
    "single": bursts.single_file,
    "lateness": punctuality.lateness,
    "distance": punctuality.distance,
    "notice": punctuality.notice,
    "neighbours": neighbours.frequent_job,
    "scale": scale.large_tables,
    "searches": scale.searches,
    "tenants": tenants.bursts,
    "members": tenants.commands,
    "timeline": timeline.periods,
    "groups": night.groups,
    "spread": night.spread,
    "requests": service.requests,
    "events": service.events,
    "floods": service.floods,
    "interfaces": features.interfaces,
    "queue": scale.full_queue,
    "dump": dump.open_transaction,
    "sustained": punctuality.sustained,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tests.bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default all")
    parser.add_argument(
        "--jobs", type=int, default=10_000, help="in a burst; the rest scales with it"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    with Testbed(options.jobs, options.repeats) as testbed:
        print(f"{hardware()}\n\n| Work | Result | Target |\n|---|---|---|")
        for part in options.parts or PARTS:
            PARTS[part](testbed)
