"""compile, export and verify: the only code that knows the order of the stages."""
