"""Back ends turn loop IR into machine code."""
