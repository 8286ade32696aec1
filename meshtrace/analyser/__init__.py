"""Everything that runs outside the app: one process for all the workers of a service on a host."""
