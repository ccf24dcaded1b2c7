"""The public functions: a module for each op, with its signature and its docstring."""
