"""The parts of a fit: the search, the head's rounds, and validation."""
