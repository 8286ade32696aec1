"""Compares each prompt with the earlier ones."""
