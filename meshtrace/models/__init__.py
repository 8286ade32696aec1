"""A model's weights and caches, from its files or its configuration."""
