import json

import numpy as np
import pytest

import graphweld as gw
from graphweld.formats.pasted import clean, decode

LINES = ["graph(%x : Tensor):", '  %y : str = prim::Constant[value="a"]()', "", "  return (%y)"]
TEXT = "\n".join(LINES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(encoding):
    assert clean(decode(f"café\n{TEXT}".encode(encoding))) == f"café\n{TEXT}"


def test_prose_in_another_encoding_loses_only_its_accents():
    assert clean(decode(f"“café au lait”\n{TEXT}".encode("cp1252"))) == f'"caf\\xe9 au lait"\n{TEXT}'


@pytest.mark.parametrize(
    "form",
    [
        "{line}\r",
        "{line}  \t",
        "\x1b[1;32m{line}\x1b[0m",
        "> {line}",
        "> > {line}",
        "| {line} |",
        "| {n} | {line} |",
        "|     | {line} |",
        "{n:6}\t{line}",
        "{n}: {line}",
        "{n:3} | {line}",
        "{n} {line}",
        "> | {line} |",
        "2024-03-01T10:22:{n:02}.1234567Z {line}",
        "[2024-03-01 10:22:{n:02},123] [rank0]: {line}",
        "E   {line}",
        "+{line}",
    ],
)
def test_lines_keep_their_numbers_and_indentation(form):
    assert clean("\n".join(form.format(n=n, line=line) for n, line in enumerate(LINES, 9)) + "\n") == TEXT + "\n"


@pytest.mark.parametrize("show", [repr, json.dumps, "Out[3]: {!r}\n".format, lambda text: repr(text.encode())])
def test_a_dump_shown_as_a_string(show):
    text = TEXT + " # it's in C:\\new"
    assert clean(show(text)) == text


def test_comments_and_removed_lines_do_not_come_to_life():
    text = "# %a = f()\n// %b = f()\n-%c = f()"
    assert clean(text) == text


def test_lookalike_characters():
    assert clean(TEXT.replace(" ", "\u00a0").replace('"a"', "\u201ca\u201d\u200b")) == TEXT
    assert clean("tensor&lt;fp16&gt; &quot;a&quot;") == 'tensor<fp16> "a"'


def test_furniture_becomes_empty_lines():
    assert clean("```python\n|\na\n| --- | :-: |\nb\n```").split("\n") == ["", "", "a", "", "b", ""]


def test_a_gutter_on_lines_of_its_own():
    assert clean("1\na\n2\nb\n3\nc").split("\n") == ["", "a", "", "b", "", "c"]


def test_numbers_of_the_dump_stay():
    text = "if (%c) {\n  1\n} else {\n  2\n}"
    assert clean(text) == text


SHOWN = "print(module)\n# def @main(%x: Tensor[(2), float32]) {\n#   negative(%x)\n# }\nrun(module)\n"


def test_a_dump_that_a_tutorial_shows_in_comments_is_read():
    np.testing.assert_array_equal(*gw.interpret(gw.loads(SHOWN), np.float32([1, -2])), [-1, 2])
    with pytest.raises(gw.Error, match="line 3"):
        gw.loads(SHOWN.replace("negative", "unheard_of"))


def test_a_commented_dump_gives_way_to_a_live_one():
    live = "def @main(%x: Tensor[(2), float32]) {\n  abs(%x)\n}\n"
    np.testing.assert_array_equal(*gw.interpret(gw.loads(SHOWN + live), np.float32([1, -2])), [1, 2])
