"""Types, interfaces and arithmetic that all layers share."""
