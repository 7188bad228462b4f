"""The language that rules are written in: patterns, conditions and equations. Start at `rule.py`."""
