"""The `graphweld` command. Whatever needs NumPy or LLVM is imported inside a command, so that help is quick."""
