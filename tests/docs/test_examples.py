"""Every fenced block of the manual. A new one is run as it stands, unless `exceptions` gives a reason not to."""

import re

import pytest

import graphweld as gw
from tests.docs import exceptions, stand_ins
from tests.docs.manual import ROOT, SECTIONS, sections
from tests.docs.running import Reader
from tests.docs.scenes import SCENES, network


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    stand_ins.common()


def case(section):
    downloads = any("hf://" in block.text for block in SECTIONS[section])
    return pytest.param(section, marks=[pytest.mark.exhaustive] * downloads)


@pytest.mark.parametrize("section", [case(section) for section in SECTIONS])
def test_a_section(section):
    reader = Reader(section, SECTIONS[section])
    SCENES.get(section, Reader.run)(reader)
    assert reader.finished


def test_the_readmes_table_of_jobs():
    table = (ROOT / "README.md").read_text().partition("## What else it does")[2].partition("\n## ")[0]
    examples = re.findall(r"(?m)^\|.*\| `(.*)` \|$", table)
    assert len(examples) == table.count("\n| ") - 1
    torch, module, _ = network()
    reader = Reader("README.md", [])
    reader.run(torch=torch, module=module, graph=gw.load("model.onnx"))
    for example in examples:
        (reader.shell if example.startswith("graphweld ") else reader.python)(example)


def test_nothing_is_kept_for_an_example_that_is_gone():
    assert SCENES.keys() <= SECTIONS.keys()
    assert exceptions.BLOCKS.keys() <= {(name, block.language) for name in SECTIONS for block in SECTIONS[name]}
    text = "".join(block.text for blocks in SECTIONS.values() for block in blocks)
    assert [pattern for pattern in exceptions.COMMANDS if not re.search(f"(?m)^{pattern}", text)] == []


@pytest.mark.parametrize(
    "page",
    [
        "```ruby\nputs 1\n```",
        "```\ngraphweld --version\n```",
        "```python\nprint(1)\n```\n\n```\n2\n```",
        "1. Run:\n\n   ~~~sh\n   graphweld run absent.onnx\n   ~~~",
        "```console\n$ graphweld --version\ngraphweld 0\n```",
        "```sh\npip install '.[absent]'\n```",
    ],
)
def test_a_wrong_example_fails(page):
    with pytest.raises(AssertionError):
        Reader("a page", sections(page)[""]).run()
