"""What every other part is built on: arrays, errors, the machine, and the types Op and Kernel."""
