"""Chooses a term in each e-class, and decides how precisely each is computed."""
