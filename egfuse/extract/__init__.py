"""An e-graph to a `Plan`: terms, kernel boundaries and schedules, chosen by one cost model.

`planner.py` drives it: `terms/` chooses terms, `partition/` divides them into groups, `loops/` makes each group a loop
body, and `schedule/` ranks the ways to run that on one of the `machines/`.
"""
