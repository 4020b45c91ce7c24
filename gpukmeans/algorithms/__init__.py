"""Each method, written once over the interfaces of `core.interfaces`."""
