"""Whether a rule is right: `checker.py` tries it on generated cases, and `first_use.py` on what it really matches."""
