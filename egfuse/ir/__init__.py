"""The terms that every stage shares: ops, dtypes, index expressions, monoids, and the graph that is compiled."""
