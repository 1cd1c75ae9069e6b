"""The toolchain: targets, and the clang that turns generated C into a code image."""
