"""Soft-MMP: a Gaussian mixture for each class, started by EM and trained discriminatively."""
