"""Running machine code. Nothing here generates any, so a start from the cache needs neither LLVM nor the loop IR."""
