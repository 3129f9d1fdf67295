"""Compile every kernel for a card that is not here. Run it without TRITON_INTERPRET; it prints a JSON line a kernel.

python -m book.ahead CAPABILITY HEAD_DIM:GROUP:DTYPE ...
"""

import json
import re
import sys
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from book.batches import random_step
from book.fp8 import random_matrix
from engine.masks import mask_in_triton
from engine.model.experts import mix_in_triton, route_in_triton
from engine.model.lora import Stack, correct_in_triton
from engine.ops import fp8, int4
from engine.ops.attention import CARDS
from engine.ops.exact import PRODUCTS, ExactOps, log_softmax
from engine.ops.fast import FastOps
from engine.ops.few import few_product
from engine.ops.matvec import matvec
from engine.ops.reference import HeadNorm
from engine.sampler import KNOBS


def compile_launch(kernel: JITFunction, capability: int, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Compile exactly what a launch with these arguments would, alignment and all."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **options)
    parsed, signature, constants, attributes = kernel._pack_args(backend, options, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=parsed.__dict__)


def launch_everything(ops: FastOps, head_dim: int, group: int, dtype: torch.dtype) -> None:
    """Call each op in each of its forms."""
    kv_heads, x = 8, torch.zeros(1, 4096, dtype=dtype)
    ops.swiglu(x)
    for residual in (None, x):
        ops.add_rmsnorm(x, residual, x[0], 1e-6)
    matvec(x, x.expand(2, -1), x[0])
    matvec(x, x.expand(4, -1), residual=x, gains=x[0], eps=1e-6, gated=True)
    for outputs, gated in ((64, False), (8192, False), (64, True)) if dtype == torch.bfloat16 else ():
        few_product(x, x.expand(outputs, -1), None if gated else x[0], ops.card, gated)
    for chunks in ([(0, 1), (0, 2)], [(0, 1)] * 128):  # with split keys and without
        batch, cache = random_step(chunks, ops.tile_tokens(group, head_dim, dtype), kv_heads, head_dim, dtype)
        qkv = torch.zeros(len(batch.rows), (group + 2) * kv_heads * head_dim, dtype=dtype)
        norm = HeadNorm(x[0], x[0], 1e-6) if len(batch.wide) else None
        queries = ops.rope_and_cache(qkv, torch.zeros(2, head_dim), cache, batch, norm)
        ops.attention(queries, cache, batch, 1.0)
        if head_dim == 256:  # Gemma's forms, and a head that turns in part
            ops.attention(queries, cache, batch, 1.0, window=1024, cap=50.0)
            ops.rope_and_cache(qkv, torch.zeros(2, 96 if norm else 0), cache, batch, norm)
            ops.geglu(x)
    batch.shared, batch.skips = batch.narrow.new_zeros(1, 3), batch.rows
    ops.attention(queries, cache, batch, 1.0)
    ops.sample(torch.zeros(1, 151_936), torch.zeros(1, KNOBS, dtype=torch.int32), torch.zeros(1, dtype=torch.int32))
    mask_in_triton(torch.zeros(1, 151_936), torch.zeros(1, 4748, dtype=torch.int32))


def launch_experts_and_adapters(ops: FastOps, dtype: torch.dtype) -> None:
    """Each line of their tables of settings. They do not depend on the heads' shape."""
    for tokens in (1, 32, 128, 2048) if dtype == torch.bfloat16 else (2048,):
        x, stack = torch.zeros(tokens, 1024, dtype=dtype), torch.zeros(1, dtype=dtype)
        routing = route_in_triton(x[:, :16], 6, True)
        mix_in_triton(x, routing, stack.expand(16, 2048, 1024), stack.expand(16, 1024, 1024), ops.card)
    for tokens, rank in ((1, 16), (256, 16), (2048, 64), (256, 512)) if dtype == torch.bfloat16 else ((256, 512),):
        x, a, b = (torch.zeros(shape, dtype=dtype) for shape in ((tokens, 1024), (2, 3 * rank, 1024), (2, rank, 1024)))
        correct_in_triton(x, x, torch.zeros(tokens, dtype=torch.int32), Stack(a, b, [512, 256, 256]))


def launch_exact_and_narrow(ops: FastOps, head_dim: int, group: int, dtype: torch.dtype) -> None:
    """The deterministic back end, and each kernel that touches a cache of 8 bits."""
    exact, eight = ExactOps(ops.card), dtype if ops.card == CARDS[80] else torch.float8_e4m3fn
    batch, cache = random_step([(0, 1), (0, 2)], 2, 8, head_dim, dtype)
    qkv = torch.zeros(3, (group + 2) * 8 * head_dim, dtype=dtype)
    queries = ops.rope_and_cache(qkv, torch.zeros(2, head_dim), cache.to(eight), batch, None)
    exact.attention(queries, cache, batch, 1.0, *((1024, 50.0) if head_dim == 256 else ()))
    if head_dim >= 128:
        batch.shared, batch.skips = batch.narrow.new_zeros(1, 3), batch.rows
        ops.attention(queries, cache.to(eight), batch, 1.0)
    if head_dim == 128:
        log_softmax(torch.zeros(1, 50_257))
        for tokens in (min(most, 1024) for most in PRODUCTS):
            for outputs in (16, 16_384):
                exact.linear(torch.zeros(int(tokens), 256, dtype=dtype), torch.zeros(outputs, 256, dtype=dtype))


def launch_fp8(ops: FastOps, capability: int, dtype: torch.dtype) -> None:
    """Each line of the tables, with a scale for each row, and the largest with groups and with unrounded inputs."""
    forms = [(1, 0, True), *((min(most, 1024), 0, True) for most in fp8.TILINGS), (1024, 128, True), (1024, 0, False)]
    with patch.object(fp8, "generation", lambda device: divmod(capability, 10)):
        for tokens, group, rounds in forms if dtype == torch.bfloat16 else forms[-2:-1]:
            x, matrix = (
                torch.zeros(tokens, 512, dtype=dtype),
                random_matrix(512, 512, group=group, rounds_inputs=rounds),
            )
            fp8.multiply(fp8.prepare(x, matrix, x, x[0], 1e-6), matrix, None, ops.card)
            fp8.scaled_matvec(x[:1], matrix, residual=x, gains=x[0], eps=1e-6, gated=True)
            if tokens in (1, 1024):
                stacks = (random_matrix(4, rows, 512, group=group, rounds_inputs=rounds) for rows in (1024, 512))
                fp8.scaled_mix(x, route_in_triton(x[:, :4], 2, True), *stacks, ops.card)


def launch_int4(ops: FastOps, dtype: torch.dtype) -> None:
    """Each line of the table, and the forms for one token, for a long step and for experts."""
    x, words = torch.zeros(1024, 1024, dtype=dtype), torch.zeros(4, 512, 256, dtype=torch.int16)
    stack = int4.Packed(words, torch.zeros(4, 8, 512, dtype=torch.int32))
    matrix = int4.Packed(stack.words[0], stack.grids[0])
    for tokens in (min(most, 1024) for most in int4.TILINGS4) if dtype == torch.bfloat16 else (16,):
        int4.matmul4(x[:tokens], matrix, x[0], ops.card)
    if dtype == torch.bfloat16:
        int4.matvec4(x[:1], matrix, residual=x[:1], gains=x[0], eps=1e-6, gated=True)
        int4.unpack_in_triton(matrix, dtype)
        int4.grouped4(x, stack, route_in_triton(x[:, :4], 2, True), False, ops.card)


def main(capability: str, *shapes: str) -> None:
    def compile_instead(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **options: Any) -> None:
        if "EARLY" in options:
            options["EARLY"] = options["launch_pdl"] = int(capability) >= 90
        args = tuple(name == "PTX" or value for name, value in zip(kernel.arg_names, args, strict=False))
        compiled = compile_launch(kernel, int(capability), args, options)
        if "PTX" in kernel.arg_names:  # these unpack into registers that a product left in flight would still read
            assert not re.search(r"wgmma\.wait_group\S* [1-9]", compiled.asm["ptx"]), compiled.name
        wide = dict(zip(kernel.arg_names, args, strict=False)).get("WIDE", False)
        print(json.dumps({"kernel": compiled.name, "shape": shape, "wide": wide, "shared": compiled.metadata.shared}))

    with patch.object(JITFunction, "run", compile_instead):
        for shape in shapes:
            head_dim, group, dtype = shape.split(":")
            for launch in (launch_everything, launch_exact_and_narrow):
                launch(FastOps(CARDS[int(capability)]), int(head_dim), int(group), getattr(torch, dtype))
        for shape in {each.split(":")[-1] for each in shapes} - {"float16"}:  # which takes bfloat16's settings
            launch_experts_and_adapters(FastOps(CARDS[int(capability)]), getattr(torch, shape))
            launch_fp8(FastOps(CARDS[int(capability)]), int(capability), getattr(torch, shape))
            launch_int4(FastOps(CARDS[int(capability)]), getattr(torch, shape))


if __name__ == "__main__":
    main(*sys.argv[1:])
