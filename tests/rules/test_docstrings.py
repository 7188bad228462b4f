import doctest
import importlib
import pkgutil

import egfuse.ir.rounding
import egfuse.rules


def test_the_examples_in_docstrings_hold():
    modules = pkgutil.walk_packages(egfuse.rules.__path__, "egfuse.rules.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    results.append(doctest.testmod(egfuse.ir.rounding))
    assert sum(result.attempted for result in results) > 20 and not any(result.failed for result in results)
