"""Markers, context, and the life of a request and of a model call."""
