import graphlib

import grimp
import pytest


def packages_above(module):
    parts = module.split(".")
    return {".".join(parts[:end]) for end in range(1, len(parts))}


def test_no_imports_form_a_circle():
    """Those within functions count, and those for the type checker, and each `__init__.py` that an import runs."""
    graph = grimp.build_graph("autotune", "autotune_sweeps", "autotune_db", cache_dir=None)
    imports = {}
    for module in graph.modules:
        named = graph.find_modules_directly_imported_by(module)
        on_the_way = {package for each in named for package in packages_above(each)}
        imports[module] = named | (on_the_way - packages_above(module) - {module})
    try:
        order = list(graphlib.TopologicalSorter(imports).static_order())
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
    assert order.index("autotune.ops.loading") < order.index("autotune.lookup") < order.index("autotune.cli.query")
