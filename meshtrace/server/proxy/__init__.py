"""A proxy in front of one engine, which gives any client's calls the verdicts that a traced app's get."""
