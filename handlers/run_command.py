"""run_command: a program from the folder that SCHEDULER_COMMANDS names."""

import os
import select
import signal
import subprocess
import time
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path
from typing import NamedTuple

from handlers import Action, Context, Failed, Firing, Handler, Unknown
from jobs.errors import QUOTED_NAME, BadInput
from jobs.payload import Payload, dumps, refuse_unknown, text_at
from jobs.text import RECORD_BYTES, exception_text, storable

ACTION = "run_command"
ENABLED_BY = "SCHEDULER_COMMANDS"

_KEYS = frozenset({"command", "args"})
_ALLOW_KEYS = frozenset({"commands"})
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ")
_CUT = "[cut] "
_OUTPUT_KEPT = RECORD_BYTES - len(_CUT)
_LAST_LINE_BYTES = 500
_VARIABLE_BYTES = 1 << 16  # more than any summary has, and half of what Linux takes
_READ_AT_ONCE = 1 << 20  # all that a pipe can hold
_BREATH = 0.002  # between reads, so that endless output takes little of the daemon's time
_LOOK_EVERY_MS = 50

_SHELL = "/bin/sh"
_STDIN, _STDOUT, _STDERR, _TO_WATCHER = range(4)
# Becomes the command, once it has told the watcher its process group. It holds the watcher's pipe
# until then, so there is no moment at which the daemon's death would go unnoticed.
_LAUNCHER = f'echo $$ >&{_TO_WATCHER} && cd / && unset OLDPWD && exec "$@" {_TO_WATCHER}>&-'
# Ends that group when its input closes: because the daemon wants that, or has died. SIGKILL follows
# SIGTERM after 2 s, or at once if the shell cannot even start `sleep`.
_WATCHER = """
trap '' HUP INT TERM
read -r group || exit
read -r nothing
trap 'kill -s KILL -- "-$group"' EXIT
kill -s TERM -- "-$group"
tenths=20
while [ $((tenths -= 1)) -ge 0 ] && kill -s 0 -- "-$group"; do sleep 0.1; done
"""


class Command(NamedTuple):
    name: str
    args: list[str]


class RunCommand(Handler):
    confirms_within = 5.0

    def check(self, payload: Payload) -> Command:
        refuse_unknown(payload, _KEYS)
        name, args = text_at(payload, "command"), payload.get("args", [])
        if not _is_plain_name(name):
            raise BadInput(
                f"'command' must be the name of a file in {ENABLED_BY}, with no slash or first dot",
                "its arguments go in 'args'",
            )
        if not isinstance(args, list) or not all(map(_is_text, args)):
            raise BadInput("'args' must be a list of texts, without NUL", "put a number in quotes")
        return Command(name, args)

    def check_allow(self, allowed: Payload) -> None:
        _commands(allowed)

    def check_permitted(self, payload: Payload, allowed: Payload) -> None:
        commands = _commands(allowed)
        if payload["command"] not in commands:
            raise BadInput(
                f"the tenant may not run {payload['command'][:QUOTED_NAME]!r}",
                f"it may run {', '.join(commands) or 'none'}",
            )

    def open(self, context: Context) -> None:
        env = context.settings.env
        self._folder = Path(env[ENABLED_BY].strip()).absolute()
        if not os.path.isdir(self._folder):
            raise BadInput(f"{self._folder} is not a folder", field=ENABLED_BY)
        self._inherited = {name: env[name] for name in _INHERITED if name in env}

    def prepare(self, firing: Firing) -> Action:
        command = self.check(firing.payload)
        if firing.tenant:
            try:
                self.check_permitted(firing.payload, firing.allowed or {})
            except BadInput as error:
                raise Failed(f"never sent: {error}") from None
        argv = [os.fsencode(self._find(command.name)), *(arg.encode() for arg in command.args)]
        return Action(partial(_perform, firing, argv, self._environment(firing)))

    def _find(self, name: str) -> Path:
        path, quoted = self._folder / name, repr(name[:QUOTED_NAME])
        try:
            target = Path(os.path.realpath(path, strict=True))
        except OSError as error:
            problem = f"cannot find {quoted} in {self._folder}: {error.strerror}"
            raise Failed(f"never sent: {problem}") from None
        if not target.is_relative_to(self._folder.resolve()):
            raise Failed(f"never sent: {quoted} is a link that leads out of {self._folder}")
        if not target.is_file() or not os.access(target, os.X_OK):
            raise Failed(f"never sent: {path} is not a file that the daemon's user may execute")
        return path

    def _environment(self, firing: Firing) -> dict[bytes, bytes]:
        ours = {
            "SCHEDULER_JOB_NAME": firing.job_name,
            "SCHEDULER_FIRING_ID": str(firing.id),
            "SCHEDULER_SCHEDULED_FOR": firing.scheduled_for.isoformat(),
        }
        if firing.report is not None:
            ours["SCHEDULER_REPORT_TEXT"] = firing.report["text"]
        inherited = {name.encode(): os.fsencode(text) for name, text in self._inherited.items()}
        return inherited | {
            name.encode(): storable(text, _VARIABLE_BYTES).encode() for name, text in ours.items()
        }


def _is_text(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name[:1] not in ("", ".") and not {"/", "\0"} & set(name)


def _commands(allowed: object) -> list[str]:
    if not isinstance(allowed, dict):
        raise BadInput('must be an object, such as {"commands": ["mail"]}')
    refuse_unknown(allowed, _ALLOW_KEYS)
    commands = allowed.get("commands")
    if not isinstance(commands, list) or not all(map(_is_plain_name, commands)):
        raise BadInput(f"'commands' must be a list of the names of files in {ENABLED_BY}")
    return commands


def _perform(firing: Firing, argv: list[bytes], env: dict[bytes, bytes]) -> str | None:
    with ExitStack() as stack:
        try:
            process = _Process(stack, argv, env)
        except OSError as error:
            raise Failed(f"never sent: it could not be started: {error.strerror}") from None
        try:
            code = process.follow(firing)
        except Exception as error:  # a fault of ours proves nothing about the command
            raise Unknown(exception_text(error), process.output()) from None
    output = process.output()
    if code == 0:
        return output
    ending = f"exit status {code}" if code > 0 else f"signal {-code}, {signal.strsignal(-code)}"
    if firing.cancelled:
        ending = f"cancelled by {firing.cancelled}: {ending}"
    if output:  # an alert and the log show the error alone
        ending += ": " + storable(output.splitlines()[-1], _LAST_LINE_BYTES)
    raise Failed(ending, output)


class _Process:
    """A started command, and its watcher. Closing `stack` ends it if it still runs."""

    def __init__(self, stack: ExitStack, argv: list[bytes], env: dict[bytes, bytes]) -> None:
        its_input, self._input = _pipe(stack)
        self._output, its_output = _pipe(stack)
        self._watcher = stack.enter_context(
            subprocess.Popen(
                [_SHELL, "-c", _WATCHER, "watcher"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                start_new_session=True,
            )
        )
        assert self._watcher.stdin
        self._to_watcher = self._watcher.stdin
        self._tail = b""
        self._pid = _spawn(
            [_SHELL.encode(), b"-c", _LAUNCHER.encode(), ACTION.encode(), *argv],
            env,
            {  # only the watcher's may replace another of these, so it comes last
                _STDIN: its_input.fileno(),
                _STDOUT: its_output.fileno(),
                _STDERR: its_output.fileno(),
                _TO_WATCHER: self._to_watcher.fileno(),
            },
        )
        its_input.close()
        its_output.close()

    def follow(self, firing: Firing) -> int:
        """Until the command exits: a child in the background may hold its output open for ever."""
        firing.progress = f"pid {self._pid}"
        unsent = b"" if firing.report is None else f"{dumps(firing.report)}\n".encode()
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        poll = select.poll()
        poll.register(self._output, select.POLLIN)
        code, pause = None, _BREATH
        while code is None or (self._to_watcher.closed and self._watcher.poll() is None):
            if firing.cancelled:
                self._to_watcher.close()
            unsent = self._write(unsent)
            poll.poll(_LOOK_EVERY_MS)
            time.sleep(pause)
            if code is None:
                code = self._exit_code()
            if not self._read():  # poll() no longer waits, and as a rule the exit is near
                pause = min(2 * pause, _LOOK_EVERY_MS / 1000)
        self._watcher.kill()
        return code

    def output(self) -> str | None:
        """The end of it."""
        data = self._tail.decode(errors="replace").replace("\0", "\ufffd").encode()
        text = data[-_OUTPUT_KEPT:].decode(errors="ignore").rstrip()
        return _CUT + text if len(data) > _OUTPUT_KEPT else text or None

    def _exit_code(self) -> int | None:
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def _write(self, data: bytes) -> bytes:
        """Returns what did not fit. The input is closed after the last of it."""
        try:
            rest = data and data[self._input.write(data) or 0 :]
        except BrokenPipeError:  # it need not read its input
            rest = b""
        if not rest:
            self._input.close()
        return rest

    def _read(self) -> bool:
        """Returns whether the output is still open."""
        data = self._output.read(_READ_AT_ONCE)
        if data:
            self._tail = (self._tail + data)[-RECORD_BYTES:]
        return data != b""


def _pipe(stack: ExitStack) -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    return stack.enter_context(FileIO(reading, "r")), stack.enter_context(FileIO(writing, "w"))


def _spawn(argv: list[bytes], env: dict[bytes, bytes], descriptors: dict[int, int]) -> int:
    """Not Popen, whose child would go on ignoring the signals that the daemon ignores."""
    actions: list[tuple[int, ...]] = [
        (os.POSIX_SPAWN_DUP2, ours, its) for its, ours in descriptors.items()
    ]
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it has been closed since
            if number not in descriptors and os.get_inheritable(number):
                actions.append((os.POSIX_SPAWN_CLOSE, number))
    return os.posix_spawn(
        argv[0],
        argv,
        env,
        file_actions=actions,
        setsid=True,
        setsigmask=(),
        setsigdef=signal.valid_signals(),
    )


HANDLER = RunCommand
