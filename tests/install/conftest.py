"""Fresh environments outside the checkout, with the project installed as a user would get it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# As it is before the tests take the proxies out: an install needs the way to the package index.
OUTSIDE = dict(os.environ)
PATIENCE = 600


def call(*command, status=0, **options):
    """All that a program prints."""
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=PATIENCE,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def uv(*args):
    return call(sys.executable, "-m", "uv", *args, env=OUTSIDE)


class Install:
    """Calling it runs one of the environment's programs."""

    def __init__(self, folder, *requirements):
        self.programs = folder / ("Scripts" if os.name == "nt" else "bin")
        uv("venv", "--python", sys.executable, folder)
        uv("pip", "install", "--python", folder, *requirements)

    def __call__(self, program, *args, **options):
        return call(self.programs / program, *args, **options)

    def python(self, code, *args, **options):
        return self("python", "-c", code, *args, **options)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "PYTEST_ADDOPTS", "RETINUE_TOKEN":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    """A copy of the working tree, so that what is tested need not be committed."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ".gitignore", "LICENSE", "README.md", "pyproject.toml":
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="package")
def wheel(source, tmp_path_factory):
    """The URL of a wheel, which is built from the source archive."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, source)
    (path,) = folder.glob("*.whl")
    return path.as_uri()


@pytest.fixture(scope="package")
def git(source):
    """The URL of a repository."""
    if not shutil.which("git"):
        pytest.skip("It needs git.")
    # A hook's GIT_DIR would lead to the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CONFIG_GLOBAL"] = os.devnull
    who = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in ["init"], ["add", "."], ["commit", "--message", "Snapshot"]:
        call("git", *who, *command, cwd=source, env=env)
    return f"git+{source.as_uri()}"
