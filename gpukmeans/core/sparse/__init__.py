"""Compressed sparse rows, and distances from them."""
