"""From loop IR to machine code. Nothing else knows LLVM."""
