"""Back ends: each turns a lowered Graph into code for one kind of processor."""
