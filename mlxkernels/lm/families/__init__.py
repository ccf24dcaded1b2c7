"""The recurrent layer of each model family: what replaces it, and how that is judged."""
