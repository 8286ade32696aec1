"""Capacity: budgets on paper, and a load driver that measures it. No app imports this."""
