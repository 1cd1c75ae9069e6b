"""An ES module with WebAssembly, for browsers and node."""
