"""The public surface as lines of text. `python tests/surface.py` adds the new ones to surface.txt, and removes none."""

import inspect
import re
import tempfile
import warnings
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path

import typer.main
from fastapi.openapi.utils import get_openapi

import engine
import engine.lang
from book.tiny import tiny_checkpoint
from engine import cli
from engine.commands.flags import ALIASES, FIXED, SHORT
from engine.pool import config, control
from engine.registry import Registry
from engine.server.serve import ServerArgs, build_app

PINNED = Path(__file__).with_name("surface.txt")


def arguments(path, function):
    """A line for each way to pass an argument, and for each that may be left out."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path}({'*' if each.kind is each.VAR_POSITIONAL else '**'})"
            continue
        default = "" if each.default is each.empty else "=" + re.sub(r" at 0x\w+", "", repr(each.default))
        yield f"{path}({each.name}{default})" + ("" if each.kind is each.KEYWORD_ONLY else f" at {place}")


def names(path, thing):
    yield path
    if inspect.isclass(thing) and issubclass(thing, Enum):
        yield from (f"{path}.{member.name}" for member in thing)
    elif inspect.isclass(thing):
        if inspect.isfunction(thing.__init__):
            yield from arguments(path, thing)
        if is_dataclass(thing):
            yield from (f"{path}.{each.name}" for each in fields(thing))
        for base in (base for base in thing.__mro__ if base.__module__.startswith("engine")):
            for name in (name for name in vars(base) if not name.startswith("_")):
                yield from names(f"{path}.{name}", getattr(thing, name))
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield from arguments(path, thing)


def python():
    for module in (engine, engine.lang):
        for name in module.__all__:
            yield from names(f"{module.__name__}.{name}", getattr(module, name))


def commands(path, command):
    yield path
    for param in command.params:
        yield from (f"{path} {spelling}" for spelling in [*param.opts, *param.secondary_opts])
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{path} {name}", inner)


def routes():
    args = engine.AsyncEngineArgs(tiny_checkpoint("llama"), device="cpu", enable_lora=True)
    llm = engine.AsyncLLM.from_engine_args(args)
    try:
        with tempfile.TemporaryDirectory() as traces:
            profiler = {"profiler": "torch", "torch_profiler_dir": traces}
            app = build_app(llm, ServerArgs(served_model_name=["m"], profiler_config=profiler))
    finally:
        llm.close()
    app.include_router(control.router)
    with warnings.catch_warnings(action="ignore"):  # of a function that answers to several methods
        paths = get_openapi(title="engine", version="0", routes=app.routes)["paths"]
    for path, methods in paths.items():
        yield from (f"{method.upper()} {path}" for method in methods)


def pool_keys():
    sections = {"server": config.ServerConfig, "server.cuda_graph": config.GraphConfig}
    for section, kind in (sections | {"models[]": config.ModelEntry, "devices[]": config.DeviceEntry}).items():
        yield from (f"{section}.{each.name}" for each in fields(kind))


def plugins():
    """The parts in each group of entry points that the manual names. The other registries are the book's own."""
    manual = "".join(page.read_text(encoding="utf-8") for page in PINNED.parents[1].glob("docs/*.md"))
    for name in ("registry", "model.loader", "pool.turns"):
        for registry in vars(import_module(f"engine.{name}")).values():
            if isinstance(registry, Registry) and re.search(rf"{registry.group}[`\"]", manual):
                yield from (f"{registry.group} {part}" for part in registry.parts)


def surface():
    spellings = [*(f"--{name}" for name in [*ALIASES, *FIXED]), *(f"-{name}" for name in SHORT)]
    parts = {
        "python": python(),
        "command": [*commands("engine", typer.main.get_command(cli.app)), *(f"engine serve {s}" for s in spellings)],
        "route": routes(),
        "pool file": pool_keys(),
        "plugin": plugins(),
    }
    return {f"{kind}: {line}" for kind, lines in parts.items() for line in lines}


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | surface())), encoding="utf-8")
