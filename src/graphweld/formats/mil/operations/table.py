"""The table that every family adds its rules to. A rule that names `states` gets what each state input holds now."""

from graphweld.formats.tables import Table

OPERATIONS = Table()
rule, rule_each = OPERATIONS.rule, OPERATIONS.rule_each
