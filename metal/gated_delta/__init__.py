"""The gated delta rule in Metal."""
