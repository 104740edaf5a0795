"""Readers: from a path to a table or to images, with their labels."""
