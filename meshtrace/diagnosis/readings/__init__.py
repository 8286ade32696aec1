"""Reduces the samples that cover a request to the conditions under which each of its models ran."""
