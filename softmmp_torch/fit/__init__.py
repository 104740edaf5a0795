"""The stages of a fit. Each is a function from frozen records to a frozen record."""
