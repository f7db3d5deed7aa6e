"""Back ends turn a fused graph into code for one kind of processor. `interface` is all that the rest may use."""
