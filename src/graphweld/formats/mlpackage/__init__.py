"""Core ML packages (`.mlpackage`), which hold a MIL program as a protobuf."""
