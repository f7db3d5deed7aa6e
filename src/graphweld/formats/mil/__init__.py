"""MIL, the text form of a compiled Core ML program."""
