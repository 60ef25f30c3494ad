"""What import-linter cannot check of the architecture."""

import ast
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


def test_private_names_of_torch_and_transformers_live_in_one_file():
    found = {
        path.relative_to(PACKAGE).as_posix(): set(private_names(path))
        for path in PACKAGE.rglob("*.py")
    }
    assert "_prefill" in found.pop("model/compat.py")
    del found["trl.py"]  # those are TRL's
    assert {name: own for name, some in found.items() if (own := some - NOT_THEIRS)} == {}
