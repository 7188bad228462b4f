"""The families of schedules. To add one, give its three functions here."""

from egfuse.codegen.lower.cpu.core import lower as lower_cpu
from egfuse.codegen.lower.team import lower as lower_simt
from egfuse.extract import bound, cost, listing
from egfuse.extract.cpu import cost as cpu_cost
from egfuse.extract.cpu import search as cpu_search
from egfuse.extract.family import Family

FAMILIES = (
    Family(listing.candidates, cost.estimate, lower_simt),
    Family(cpu_search.candidates, cpu_cost.estimate, lower_cpu),
    Family(bound.candidates, bound.estimate, lower_simt),
)
