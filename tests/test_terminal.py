import io
import json
import sys

from graphweld import terminal


def test_control_characters_are_spelled_out(capsys):
    terminal.write("[bold]é\x1b[2J\r\x9b\u202e\nnext")
    assert capsys.readouterr().out == "[bold]é\\x1b[2J\\r\\x9b\\u202e\nnext\n"


def test_a_name_cannot_start_a_line(capsys):
    terminal.tell("note", "a\nerror: b")
    assert capsys.readouterr().err == "note: a\n  error: b\n"
    assert terminal.table([["a\nb", "c"]]) == "a\\nb  c"


def test_json_is_strict():
    assert json.loads(terminal.to_json({"a": [float("nan"), float("inf"), 1.5]})) == {"a": [None, None, 1.5]}


def test_progress_shows_only_on_a_terminal(monkeypatch):
    with terminal.progress_bar() as report:
        assert report is None
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(terminal, "_QUIET_SECONDS", -1)
    for name, value in {"TERM": "xterm", "TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1"}.items():
        monkeypatch.setenv(name, value)
    with terminal.progress_bar() as report:
        report("[kernels]", 3, 7)
    assert "[kernels]" in screen.getvalue() and "3/7" in screen.getvalue()
