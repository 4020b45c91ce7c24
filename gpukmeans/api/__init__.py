"""The public names: check the parameters, delegate, and convert the results."""
