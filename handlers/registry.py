"""One handler per action type: the built-in ones, and those of SCHEDULER_HANDLERS."""

import importlib
import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Collection, Mapping
from functools import cache
from types import ModuleType

import handlers
from handlers import BatchHandler, Firing, Handler
from jobs.errors import BadInput, suggestion
from jobs.payload import Payload
from jobs.text import exception_text, text_of

_SETTING = "SCHEDULER_HANDLERS"


class ModuleHandler(Handler):
    """A module with a blocking `run(firing)` and, optionally, `check(payload)`."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def check(self, payload: Payload) -> None:
        try:
            if hasattr(self._module, "check"):
                self._module.check(payload)
        except ValueError as error:
            raise BadInput(text_of(error)) from error
        except Exception as error:
            raise BadInput(exception_text(error)) from error

    def run(self, firing: Firing) -> object:
        return self._module.run(firing)


def cannot_perform(action: str, known: Collection[str]) -> str:
    switches = {module.ACTION: _switch(module) for module in _built_in()}
    if switch := switches.get(action):
        return f"the scheduler cannot perform action type {action!r} unless {switch} is set"
    parts = [
        f"the scheduler cannot perform action type {action!r}",
        f"it can perform {', '.join(sorted(known))}",
        suggestion(action, known),
    ]
    return "; ".join(filter(None, parts))


def load(env: Mapping[str, str]) -> dict[str, Handler | BatchHandler]:
    """Every handler that is turned on, by action type."""
    modules = [
        (module.__name__, module)
        for module in _built_in()
        if not (switch := _switch(module)) or env.get(switch, "").strip()
    ]
    named = [name.strip() for name in env.get(_SETTING, "").split(",")]
    modules += [(name, _import(name)) for name in named if name]
    registry: dict[str, Handler | BatchHandler] = {}
    sources: dict[str, str] = {}
    for name, module in modules:
        action = getattr(module, "ACTION", None)
        if not action or not isinstance(action, str):
            raise BadInput(f"{name} must set ACTION to its action type", field=_SETTING)
        if action in registry:
            raise BadInput(
                f"{sources[action]} and {name} both handle {action!r}",
                "keep one, or give it another ACTION",
                field=_SETTING,
            )
        registry[action], sources[action] = _handler(name, module), name
    return registry


@cache
def _built_in() -> list[ModuleType]:
    """The modules of this package that have ACTION."""
    found = pkgutil.iter_modules(handlers.__path__, "handlers.")
    modules = [importlib.import_module(each.name) for each in found]
    return [module for module in modules if hasattr(module, "ACTION")]


def _switch(module: ModuleType) -> str | None:
    """The setting without which a built-in handler is off, if it has one."""
    return getattr(module, "ENABLED_BY", None)


def _handler(name: str, module: ModuleType) -> Handler | BatchHandler:
    kind = getattr(module, "HANDLER", None)
    if isinstance(kind, type) and issubclass(kind, BatchHandler):
        return kind()
    if isinstance(kind, type) and issubclass(kind, Handler):
        _require_blocking(name, kind.run)
        return kind()
    _require_blocking(name, getattr(module, "run", None))
    return ModuleHandler(module)


def _require_blocking(name: str, run: object) -> None:
    # Calling any of these runs none of its body, and would pass for a success.
    lazy = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if not callable(run) or any(test(run) for test in lazy):
        raise BadInput(f"{name} must define a plain, blocking run(firing)", field=_SETTING)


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
        raise BadInput(f"cannot load {name}: {exception_text(error)}", field=_SETTING) from None
    return module
