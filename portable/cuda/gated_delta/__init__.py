"""The chunked gated delta rule on tensor cores."""
