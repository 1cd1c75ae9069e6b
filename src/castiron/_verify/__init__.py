"""Checks a program against the answers that its front end expects."""
