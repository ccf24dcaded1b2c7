"""Speculative decoding: a drafter guesses a few tokens, and the model checks them in one step."""
