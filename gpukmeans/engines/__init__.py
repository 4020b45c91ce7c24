"""Engines: the passes over the rows, behind the interface in `base`."""
