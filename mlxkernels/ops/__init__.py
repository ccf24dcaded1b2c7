"""A folder for each op. It holds all of that op that is not a kernel."""
