"""Published weights. A test that needs some is skipped where they cannot be downloaded."""

import pytest

import graphweld as gw
from graphweld.formats import hub


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {str(error).splitlines()[0]}")


def downloaded(address):
    try:
        return hub.fetch(address)
    except gw.InputError as error:
        if "cannot download" not in error.problem:
            raise
        pytest.skip(f"{address}: {error.problem}")
