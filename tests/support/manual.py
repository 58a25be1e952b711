"""Running the examples of the pages in docs/, as a reader would."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile

from tests.support.command import COMMAND
from tests.support.servers import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def example(name, holding):
    """The one code block of a page that holds some text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)
    (block,) = [block for block in blocks if holding in block]
    return block


@contextmanager
def terminal(script, cwd, env, **options):
    """bash, in a process group of its own that is killed afterwards. Any failure ends it."""
    prelude = f'set -eo pipefail; scheduler() {{ {shlex.join(COMMAND)} "$@"; }}\n'
    with subprocess.Popen(
        ["bash", "-c", prelude + script],
        cwd=cwd,
        env=env,
        text=True,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        **options,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def follow(script, cwd, env, **options):
    """Run it to its end, and return what it printed."""
    with TemporaryFile("w+") as output:
        with terminal(script, cwd, env, stdout=output, **options) as process:
            process.wait(120)
        output.seek(0)
        printed = output.read()
    assert process.returncode == 0, printed
    return printed
