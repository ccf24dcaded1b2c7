"""One module for each library that `mk.compat` stands in for."""
