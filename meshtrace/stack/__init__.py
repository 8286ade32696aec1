"""The monitoring stack's files, written for one site."""
