"""What import-linter cannot check of the architecture."""

import ast
from collections import Counter
from pathlib import Path

import hf_cb

PACKAGE = Path(hf_cb.__file__).parent


def is_private(name):
    return isinstance(name, str) and name[:1] == "_" and name[1:2].isalpha()


NOT_THEIRS = {
    "_replace",
    "_fields",
    "_make",
    "_bias",
    "_pattern",
}  # a named tuple's, and ends of names


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
            yield from filter(is_private, [node.attr])
        elif isinstance(node, ast.Constant):
            yield from filter(is_private, [node.value])
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from filter(
                is_private, [*node.module.split("."), *(name.name for name in node.names)]
            )


def test_no_two_public_classes_have_one_name():
    trees = (ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    assert names["Engine"] == 1
    assert [name for name, count in names.items() if count > 1 and not is_private(name)] == []


def test_private_names_of_torch_and_transformers_live_in_one_file():
    found = {
        path.relative_to(PACKAGE).as_posix(): set(private_names(path))
        for path in PACKAGE.rglob("*.py")
    }
    assert "_prefill" in found.pop("model/compat.py")
    del found["trl.py"]  # those are TRL's
    assert {name: own for name, some in found.items() if (own := some - NOT_THEIRS)} == {}
