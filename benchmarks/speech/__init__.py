"""Whisper in castiron, faster-whisper and whisper.cpp."""
