"""How long things take: the critical path, the cost of a step, baselines, and replay."""
