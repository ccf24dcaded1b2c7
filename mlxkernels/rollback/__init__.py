"""What lets a recurrent cache take tokens back: a log of what its layer was fed."""
