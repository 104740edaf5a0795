"""The parts of a fit: racing the maps, the networks' rounds, and validation."""
