import ast
from collections import Counter
from pathlib import Path

TOP = Path(__file__).parents[1]


def test_a_search_for_a_class_finds_one():
    files = (path for package in ("trainonce", "trainer", "orchestrator") for path in (TOP / package).rglob("*.py"))
    trees = (ast.parse(path.read_bytes()) for path in files)
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert ("ChunkState" in names, [name for name, count in names.items() if count > 1]) == (True, [])
