"""One module an op: its signature, its docstring and the checks of its arguments."""
