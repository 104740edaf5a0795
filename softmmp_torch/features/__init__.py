"""Encoders: from tables and images, as users have them, to features."""
