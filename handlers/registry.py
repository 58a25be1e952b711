"""One handler per action type: the built-in ones, and those of SCHEDULER_HANDLERS."""

import importlib
import importlib.util
import inspect
import json
import pkgutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import ModuleType

import handlers
from handlers import Firing, Handler
from jobs.errors import BadInput
from jobs.payload import Payload, did_you_mean
from jobs.text import exception_text, text_of


class Plain(Handler):
    """A module with a blocking `run(firing)` and, optionally, `check(payload)`."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def check(self, payload: Payload) -> None:
        try:
            if hasattr(self.module, "check"):
                self.module.check(payload)
        except Exception as error:
            raise BadInput(
                text_of(error) if isinstance(error, ValueError) else exception_text(error)
            ) from error

    def run(self, firing: Firing) -> str | None:
        self.check(firing.payload)
        result = self.module.run(firing) if firing.begin() else None
        if result is None or isinstance(result, str):
            return result
        # The work is done, so a result that cannot be written must not make it a failure.
        with suppress(Exception):
            if isinstance(result, dict | list):
                return json.dumps(result, ensure_ascii=False, default=str)
        return text_of(result)


class Missing(Handler):
    """Stands for every action type that has no handler."""

    capacity = 1000

    def __init__(self, known: Collection[str]) -> None:
        self.known = known

    def start(self, firings: list[Firing]) -> None:
        error = cannot_perform(firings[0].claim.action, self.known)
        for firing in firings:
            firing.end("failed", error)


def cannot_perform(action: str, known: Collection[str]) -> str:
    return (
        f"the scheduler cannot perform action type {action!r}; "
        f"it can perform {', '.join(sorted(known))}{did_you_mean(action, known)}"
    )


def load(env: Mapping[str, str]) -> dict[str, Handler]:
    """Every handler, by action type. A module in this package that has ACTION is built in."""
    own = [f"handlers.{found.name}" for found in pkgutil.iter_modules(handlers.__path__)]
    modules = [(n, m) for n in own if hasattr(m := importlib.import_module(n), "ACTION")]
    named = [name.strip() for name in env.get("SCHEDULER_HANDLERS", "").split(",")]
    modules += [(name, _import(name)) for name in named if name]
    registry: dict[str, Handler] = {}
    sources: dict[str, str] = {}
    for name, module in modules:
        action = getattr(module, "ACTION", None)
        if not action or not isinstance(action, str):
            raise BadInput(f"SCHEDULER_HANDLERS: {name} must set ACTION to its action type")
        if action in registry:
            raise BadInput(
                f"SCHEDULER_HANDLERS: {sources[action]} and {name} both handle {action!r}; "
                "keep one, or give it another ACTION"
            )
        registry[action], sources[action] = _handler(name, module), name
    return registry


def _handler(name: str, module: ModuleType) -> Handler:
    kind = getattr(module, "HANDLER", None)
    if isinstance(kind, type) and issubclass(kind, Handler):
        return kind()
    run = getattr(module, "run", None)
    # Calling any of these runs none of its body, and would pass for a success.
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if not callable(run) or any(test(run) for test in lazy):
        raise BadInput(f"SCHEDULER_HANDLERS: {name} must define a plain, blocking run(firing)")
    return Plain(module)


def _import(name: str) -> ModuleType:
    try:
        if not name.endswith(".py"):
            return importlib.import_module(name)
        # Under a name of its own, so that a handler saved as queue.py hides no library.
        spec = importlib.util.spec_from_file_location(f"scheduler_handler_{len(sys.modules)}", name)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise BadInput(f"SCHEDULER_HANDLERS: cannot load {name}: {exception_text(error)}") from None
    return module
