import doctest
import importlib
import pkgutil

import pytest

from egfuse import codegen, compiler, extract


@pytest.mark.parametrize("package", [codegen, compiler, extract], ids=lambda package: package.__name__)
def test_the_examples_in_docstrings_hold(package):
    modules = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    assert any(result.attempted for result in results) and not any(result.failed for result in results)
