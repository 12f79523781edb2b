"""Runs a script on a release of a framework in which one name has changed: PACKAGE NAME SCRIPT ARGUMENT..."""

import re
import runpy
import sys
from importlib.machinery import SourceFileLoader

_, package, name, *sys.argv = sys.argv
usual = SourceFileLoader.get_code


def is_inside(module):
    return f"{module}.".startswith(f"{package}.")


def get_code(loader, module):
    if not (is_inside(module) and name in (text := loader.get_source(module))):
        return usual(loader, module)
    return compile(re.sub(rf"\b{name}\b", f"{name}_moved", text), loader.path, "exec")


SourceFileLoader.get_code = get_code
for module in [*filter(is_inside, sys.modules)]:
    parent, _, child = module.rpartition(".")
    if not is_inside(parent) and parent:
        vars(sys.modules[parent]).pop(child, None)
    del sys.modules[module]
runpy.run_path(sys.argv[0], run_name="__main__")
