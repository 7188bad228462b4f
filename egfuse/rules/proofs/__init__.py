"""Proofs of rules, by the solver Z3. Only `check_rule` imports these modules, and only if Z3 is installed."""
