"""A proxy before one engine, which gives any client's calls the verdicts that a traced app's get."""
