"""Named data sets, and readers for the files that users bring."""
