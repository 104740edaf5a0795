"""Maps: from an encoder's features to the few that a network sees."""
