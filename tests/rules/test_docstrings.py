import doctest
import importlib
import pkgutil

import pytest


@pytest.mark.parametrize(("package", "least"), [("egfuse.ir", 5), ("egfuse.graph", 5), ("egfuse.rules", 18)])
def test_the_examples_in_docstrings_hold(package, least):
    modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert sum(result.attempted for result in results) >= least and not any(result.failed for result in results)
