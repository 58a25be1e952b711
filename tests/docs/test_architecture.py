"""The rules that docs/architecture.md states for the code."""

import ast
import re

import pytest

from tests.support.manual import page
from tests.support.servers import ROOT

FLOORS = ["jobs", "sql", "handlers", "scheduler", "interfaces"]  # lowest first
NATS_CODE = {"bridge.py", "cluster.py", "link.py", "nats_client.py", "nats_connection.py"}
NATS_CODE |= {"micro.py", "service_link.py"}


def files(floor):
    found = [*ROOT.glob(f"{floor}/**/*.py"), *ROOT.glob(f"{floor}.py")]
    assert found
    return found


def nodes(file, *kinds):
    return [node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kinds)]


def imported(file):
    modules = [alias.name for node in nodes(file, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes(file, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize("floor", FLOORS)
def test_each_floor_imports_only_from_those_below(floor):
    above = set(FLOORS[FLOORS.index(floor) + 1 :])
    assert not [file for file in files(floor) if imported(file) & above]


def test_only_the_nats_code_is_asynchronous():
    every = [file for floor in FLOORS for file in files(floor)]
    assert {file.name for file in every if nodes(file, ast.AsyncFunctionDef)} <= NATS_CODE


def test_every_insert_names_its_columns_and_every_parameter_has_a_name():
    for file in ROOT.glob("sql/*/*.sql"):
        text = file.read_text()
        unnamed = r"INSERT INTO [\w.]+(?: AS \w+)?\s+(?:VALUES|SELECT|TABLE)"
        assert not re.findall(unnamed, text), file
        assert file.parent.name != "queries" or not re.findall(r"\$\d", text), file


def test_every_thread_is_listed():
    source = "".join(file.read_text() for floor in FLOORS for file in files(floor))
    names = set(re.findall(r'\bspawn\("(\w+)"', source))
    assert len(names) > 3
    assert not [name for name in names if f"`{name}`" not in page("architecture")]
