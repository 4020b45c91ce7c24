"""Algorithms over the engine interface. They name no device."""
