"""The table that every family adds its rules to. A rule that names `printed` gets the type printed for its result."""

from graphweld.formats.tables import Table

OPERATIONS = Table()
rule = OPERATIONS.rule
