"""Unpickling runs code, so the package does it only to what this same program has just written."""

import ast
import re

from serving import ROOT

RISKY = re.compile(
    r"(pickle|marshal|joblib|dill|shelve)\.(loads?|open|Unpickler)|torch\.load|(np|numpy)\.load|yaml\.(unsafe_|full_)?load\w*"
    r"|.*\.(recv_pyobj|all_gather_object|gather_object|\w+_object_list)"
)
KNOWN = {
    "server/process.py": ["pickle.loads"] * 2,  # a note from the parent, in a folder that only this user can enter
    "ranks.py": ["pickle.loads"],  # the same
    "grammar.py": ["pickle.load", "pickle.loads"],  # the two pipes to a child
    "speculation/eagle.py": ["torch.load"],  # with weights_only, and only under trust_remote_code
}


def test_only_the_known_places_unpickle():
    found = {}
    for path in (ROOT / "engine").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not any(RISKY.fullmatch(f"{node.module}.{alias.name}") for alias in node.names), path
            if isinstance(node, ast.Call) and RISKY.fullmatch(name := ast.unparse(node.func)):
                assert name != "torch.load" or "weights_only=True" in ast.unparse(node), path
                found.setdefault(path.relative_to(ROOT / "engine").as_posix(), []).append(name)
    assert {path: sorted(names) for path, names in found.items()} == KNOWN
