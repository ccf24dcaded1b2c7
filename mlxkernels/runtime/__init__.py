"""From a call to a kernel: checks, the choice of a kernel, kept plans, and gradients.

Nothing here names an op. It knows an op by its declaration, and a back end by its table.
"""
