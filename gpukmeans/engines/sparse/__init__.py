"""Engines for rows of which only the values that aren't zero are stored."""
