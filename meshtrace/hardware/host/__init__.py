"""Readings of the host and of the engines' processes. One file for each source."""
