"""Front ends: each gives a Graph, a signature and a source of expected answers."""
