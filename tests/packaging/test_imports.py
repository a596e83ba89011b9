"""The shape of the import graph. The order of the packages is import-linter's to check."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("cerco", cache_dir=None)  # with the imports inside functions
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises, naming the cycle
    assert order.index("cerco.core.policy.decide") < order.index("cerco.cli.run")
