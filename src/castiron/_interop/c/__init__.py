"""C source that needs no runtime."""
