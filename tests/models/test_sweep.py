"""Every architecture of the catalogue, through every route, gives what docs/models.md says.

`python -m tests.models.test_sweep [FOLDER]` runs them all and rewrites that table. It keeps the exports in FOLDER.
"""

import contextlib
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pytest

from tests.models.catalog import ARCHITECTURES, FAMILIES
from tests.models.routes import RIGHT, ROUTES, WRONG, Trial

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"(?m)^\| Family .*\n(\|.*\n)+")


def documented():
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.search(PAGE.read_text())[0].splitlines()]
    return {row[1]: dict(zip(ROUTES, row[2:], strict=True)) for row in rows[2:]}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_verdict_is_as_documented(name, route, tmp_path):
    verdict = ROUTES[route](Trial(ARCHITECTURES[name], tmp_path))
    assert str(verdict) == documented()[name][route], verdict.detail


def test_the_table_is_complete_and_nearly_all_right():
    assert list(documented()) == list(ARCHITECTURES)
    cells = [(route, cell) for row in documented().values() for route, cell in row.items()]
    assert not [cell for _, cell in cells if cell.startswith(WRONG)]
    right = [route for route, cell in cells if cell.startswith(RIGHT)]
    partial = [cell for route, cell in cells if route == "ONNX" and cell.startswith(RIGHT) and "sizes" in cell]
    assert len(right) - len(partial) >= 0.95 * len(cells)
    assert f"{len(right) - len(partial)} of the {len(cells)} cases" in PAGE.read_text()


def write_table(folder):
    lines = [f"| Family | Architecture | {' | '.join(ROUTES)} |", "|---" * (2 + len(ROUTES)) + "|"]
    for family, members in FAMILIES.items():
        for architecture in members:
            trial = Trial(architecture, folder)
            cells = [family * (architecture is members[0]), architecture.name, *(run(trial) for run in ROUTES.values())]
            lines.append(f"| {' | '.join(map(str, cells))} |")
            print(lines[-1], flush=True)
    PAGE.write_text(TABLE.sub("\n".join(lines) + "\n", PAGE.read_text()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else tempfile.TemporaryDirectory() as folder:
        write_table(Path(folder))
