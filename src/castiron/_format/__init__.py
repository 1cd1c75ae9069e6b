"""The `.iron` file: what it holds, and how it is written and read."""
