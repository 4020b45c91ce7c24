"""The passes over the rows, behind the interfaces of `core.interfaces`."""
