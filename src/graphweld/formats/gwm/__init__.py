"""The `.gwm` file, which docs/gwm.md defines. Whatever one release writes, every later one must read."""
