"""Lowering: from a Graph to loops and kernel requests over placed memory."""
