"""The CPU back end: the only code that knows LLVM."""
