"""The wheel, installed outside the checkout on a machine with no compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.graphs import shared

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    (wheel,) = folder.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", wheel)
    return folder / "site"


@pytest.fixture
def installed(site, tmp_path):
    """Runs Python on the installed package, with no program at all on PATH."""
    environment = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(site)}
    return lambda *arguments: python(*arguments, cwd=tmp_path, env=environment)


def test_every_file_ships(site, installed):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    assert files(site / "graphweld") == files(ROOT / "src" / "graphweld")
    assert installed("-c", "import graphweld; print(graphweld.__file__)").startswith(str(site))


def test_the_demo_names_its_drawings(installed, tmp_path):
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (answers,) = (line for line in installed(examples / "demo.py").splitlines() if "%" in line)
    assert answers.split()[::2] == ["ring", "square", "cross", "triangle"]


@pytest.mark.parametrize("dump", ["lstm_cell_fused.txt", "rnnt_decoder.txt"])
def test_the_command_runs_a_dump(site, installed, dump):
    report = installed(site / "bin" / "graphweld", "run", shared(f"dumps/{dump}"), "--random", "--check")
    assert "agrees with the interpreter" in report
