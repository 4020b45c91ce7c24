"""The suites. Every module here is imported at start, so optional packages load inside steps."""
