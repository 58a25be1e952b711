"""`contains` agrees with PostgreSQL's @>."""

import random

from jobs.containment import contains
from jobs.payload import loads

SCALARS = 'null true false 0 1 1.0 1e0 0.1 0.10000000000000000001 "1" "a"'.split()  # noqa: SIM905


def some_json(rng, depth):
    kind = rng.choice(["scalar", "array", "object"]) if depth else "scalar"
    if kind == "scalar":
        return rng.choice(SCALARS)
    values = [some_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "array":
        return f"[{','.join(values)}]"
    return "{" + ",".join(f'"{rng.choice("ab")}":{value}' for value in values) + "}"


def test_it_agrees_with_jsonb(postgres):
    rng = random.Random(1)
    texts = list({some_json(rng, rng.randrange(4)): None for _ in range(600)})
    pairs = postgres.admin(
        "SELECT a, b, a::jsonb @> b::jsonb FROM unnest(%(t)s::text[]) a, unnest(%(t)s::text[]) b",
        {"t": texts},
    )
    values = {text: loads(text) for text in texts}
    assert not [(a, b) for a, b, truth in pairs if contains(values[a], values[b]) != truth]
    assert sum(truth for a, b, truth in pairs if a != b) > 500
