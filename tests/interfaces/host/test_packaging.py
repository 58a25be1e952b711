"""The wheel, the git URL and the set-up that `make` does."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from scheduler import VERSION
from tests.support.servers import ROOT, clean_env

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd="/", **env):
    env = {k: v for k, v in clean_env(**env).items() if not k.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of the work tree as it is now."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", folder)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    run("git", *author, "commit", "-qm", "Test", "--no-gpg-sign", "--no-verify", cwd=folder)
    return folder


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(form, clone, tmp_path, postgres):
    source = f"git+{clone.as_uri()}"
    if form == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, clone)
        (source,) = tmp_path.glob("*.whl")
        with zipfile.ZipFile(source) as wheel:
            tops = {name.split("/")[0] for name in wheel.namelist() if "dist-info" not in name}
        assert tops == {"scheduler.py", "interfaces", "handlers", "sql", "jobs"}

    # It borrows our libraries, so that the test needs no index.
    target = tmp_path / "venv"
    venv.create(target, symlinks=True)
    (site,) = target.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run(*PIP, "--python", target / "bin/python", "install", "--ignore-installed", *OFFLINE, source)
    shutil.rmtree(clone)
    assert run(target / "bin/python", "-c", "import sql; print(sql.__file__)").startswith(str(site))

    name = postgres.new_database()
    env = {"SCHEDULER_DATABASE_URL": postgres.url(name, name)}
    command = target / "bin/scheduler"
    assert run(command, "--version") == f"scheduler {VERSION}\n"
    with subprocess.Popen([command, "run"], cwd="/", env=clean_env(**env)) as daemon:
        try:
            run(command, "init", **env)
            run(command, "add", "job", "@yearly", "execute_sql", "statement=SELECT 1", **env)
            run("timeout", "60", command, "fire", "--wait", "job", **env)
        finally:
            daemon.terminate()
    assert daemon.returncode == 0


@pytest.mark.parametrize("root", [True, False])
def test_a_missing_package_is_installed_or_else_the_command_is_printed(tmp_path, root):
    for name, script in {
        "id": f"echo {0 if root else 1000}",
        "sudo": "exit 1",
        "apt-get": f'echo "$@" >> {tmp_path}/calls',
        "python-without-venv": "exit 1",
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python-without-venv"}
    command = [ROOT / ".ci" / "packages", "servers"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if root:
        assert done.returncode == 0
        assert (tmp_path / "calls").read_text().endswith(" -qq python3-venv\n")
    else:
        assert done.returncode == 1 and not (tmp_path / "calls").exists()
        assert "sudo apt-get install -y --no-install-recommends python3-venv\n" in done.stderr
