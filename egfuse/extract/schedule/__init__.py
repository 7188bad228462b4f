"""The families of schedules, and the search that ranks them. `family.py` has their interface."""
