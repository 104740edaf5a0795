"""A network of the user's own, trained end to end under one of the heads: `model=custom`."""
