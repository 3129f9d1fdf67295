"""`engine serve` on a loopback port, with one more route: POST /probe/NAME runs a function of this file in the core.

That is how soak.py and faults.py read the engine's own memory, on a card that others share, and make it hang.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

MIB = 1 << 20


def vitals(core: Any) -> dict[str, Any]:
    """What a core holds, and what it has done."""
    import torch

    stats, slabs, shelf = core.stats(), core.device.slabs, getattr(core.loop.ledger, "shelf", None)
    reserved = torch.cuda.memory_reserved(core.device.torch) if core.device.is_gpu else 0
    return {
        "pid": os.getpid(),
        "device": torch.cuda.get_device_name(core.device.torch) if core.device.is_gpu else "cpu",
        "device_mib": (slabs.used * slabs.slab_bytes + reserved) / MIB,
        "pages_held": stats.pages_used,
        "requests_held": stats.running + stats.waiting + len(getattr(core.loop.guide, "cursors", ())),
        "pages_to_host": shelf.stored if shelf else 0,
        "pages_from_host": shelf.loaded if shelf else 0,
        **{name: getattr(stats, name) for name in ("steps", "generated_tokens", "cached_tokens", "preemptions")},
    }


def deadlock(core: Any) -> None:
    """Put the core's thread to sleep for ever, while its other threads live."""
    threading.Event().wait()


def main() -> None:
    """The `engine` command, with the probe among its routes."""
    from fastapi import APIRouter, Request

    from engine import cli
    from engine.server.app import find_model
    from engine.server.serve import ROUTERS

    router = APIRouter()

    @router.post("/probe/{name}")
    async def probe(name: str, request: Request) -> Any:
        return await find_model(request.app.state.backend, None)[1].call({"vitals": vitals, "deadlock": deadlock}[name])

    ROUTERS.append(router)
    cli.main()


@dataclass
class Server:
    """A running server, and a client of it."""

    process: psutil.Popen
    log: Path
    http: aiohttp.ClientSession

    async def post(self, path: str, body: Any = None) -> Any:
        async with self.http.post(path, json=body) as reply:
            if reply.status != 200:
                raise RuntimeError(f"{path} answered {reply.status}: {await reply.text()}")
            return await reply.json(content_type=None)

    def memory(self) -> dict[str, float]:
        """The resident MiB of the HTTP process, and of all that it has started."""
        engine = sum(child.memory_info().rss for child in self.process.children(recursive=True))
        return {"http_mib": self.process.memory_info().rss / MIB, "engine_mib": engine / MIB}


@asynccontextmanager
async def served(*words: object) -> AsyncIterator[Server]:
    """Run `engine serve` with these words, until the block ends."""
    here = Path(__file__).resolve().parent
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(here), str(here.parent), *sys.path])}
    command = [sys.executable, "-c", "import served; served.main()", "serve", *map(str, words), "--port", "0"]
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        process, log = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment), Path(file.name)
        try:
            while not (address := re.search(r"Serving on (\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise RuntimeError("The server did not start.")
                await asyncio.sleep(0.1)
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)  # the server drops idle ones after 5 s
            options = {"connector": connector, "timeout": aiohttp.ClientTimeout(), "read_bufsize": MIB}
            async with aiohttp.ClientSession(address[1], **options) as http:
                yield Server(process, log, http)
        except BaseException:
            print(log.read_text()[-3000:], file=sys.stderr)
            raise
        finally:
            if process.poll() is None:
                process.kill()
            process.wait()
