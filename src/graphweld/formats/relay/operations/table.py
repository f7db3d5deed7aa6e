"""The table that every family adds its rules to.

A rule that names `printed` gets the type printed for its result. One that names `is_late` learns whether the dump
shows that it is from TVM 0.8 or later.
"""

from graphweld.formats.tables import Table

OPERATIONS = Table()
rule, rule_each = OPERATIONS.rule, OPERATIONS.rule_each
