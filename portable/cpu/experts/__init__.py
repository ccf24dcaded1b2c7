"""The router of a mixture of experts. The experts themselves run on `linear`."""
