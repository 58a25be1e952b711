"""Builds the single file: `python -m interfaces.host.single dist/scheduler.pyz`.

Its inputs are this checkout, the libraries installed beside it and the version of Python. No date,
path or order of files gets in, so the same inputs give the same bytes.
"""

import io
import marshal
import sys
import zipfile
from collections.abc import Iterator
from importlib.metadata import files
from importlib.util import MAGIC_NUMBER, source_hash
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = "interfaces", "handlers", "sql", "jobs"
OURS = "scheduler.py", "sql/*/*.sql", *(f"{package}/**/*.py" for package in PACKAGES)
EXAMPLES = (
    "jobs.toml",
    "receiver.py",
    "alert_listener.py",
    "touch_file.py",
    "scheduler.service",
    "alerts.yml",
)
# tzdata stands in for the zones that a host lacks.
LIBRARIES = "psycopg", "typing-extensions", "nats-py", "croniter", "python-dateutil", "tzdata"
# Of no use at run time, or telling of the environment that the library was installed in.
LEFT_OUT = {"__pycache__", "tests", "RECORD", "INSTALLER", "REQUESTED", "direct_url.json"}


def sources() -> dict[str, bytes]:
    paths = {p.relative_to(ROOT).as_posix(): p for pattern in OURS for p in ROOT.glob(pattern)}
    paths["__main__.py"] = paths.pop("interfaces/host/bootstrap.py")
    del paths["interfaces/host/single.py"]
    paths |= {f"examples/{name}": ROOT / "examples" / name for name in EXAMPLES}
    paths |= {f"examples/commands/{p.name}": p for p in ROOT.glob("examples/commands/*")}
    for library in LIBRARIES:
        for file in files(library) or ():
            if not LEFT_OUT & {*file.parts}:
                paths[file.as_posix()] = Path(file.locate())
    return {name: path.read_bytes() for name, path in paths.items()}


def entries() -> Iterator[tuple[str, bytes]]:
    for name, data in sorted(sources().items()):
        yield name, data
        # A zip has no __pycache__. Another version of Python passes over these for the source.
        if name.endswith(".py") and not name.startswith(("__main__", "examples/")):
            code = compile(data, name, "exec", dont_inherit=True, optimize=0)
            unchecked = (1).to_bytes(4, "little")  # PEP 552
            yield f"{name}c", MAGIC_NUMBER + unchecked + source_hash(data) + marshal.dumps(code)


def build(target: Path) -> None:
    content = io.BytesIO()
    content.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in entries():
            entry = zipfile.ZipInfo(name)  # dated 1980
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, 9)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content.getvalue())
    target.chmod(0o755)
    print(f"{target}: {target.stat().st_size:,} bytes")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
