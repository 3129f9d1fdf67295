"""Drawings, tiny models that see, and transformers as their oracle."""

import base64
import functools
import hashlib
import io
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image, ImageDraw
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from book.tiny import SHAPE, tiny_tokenizer
from engine.config import PAGE
from engine.requests import Picture, Request

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PLACEHOLDERS = {"idefics3": "<image>", "qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>"}
SPECIAL = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
CHAT = (  # like the first templates of SmolVLM, it reads only lists of parts
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ '\n' }}{% endfor %}assistant:"
)
_folders = TemporaryDirectory(prefix="tiny-seers-")


def drawing(shape: str, colour: str, size: tuple[int, int]) -> Image.Image:
    """A square or a circle on white."""
    image, (x, y), reach = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2), min(size) // 3
    pen = ImageDraw.Draw(image)
    (pen.ellipse if shape == "circle" else pen.rectangle)([x - reach, y - reach, x + reach, y + reach], fill=colour)
    return image


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    """An image's file."""
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file: bytes, media_type: str = "image/png") -> str:
    """A file, as a client puts it into a request."""
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def arrow() -> Image.Image:
    """A dark arrow on white, which points up."""
    image = Image.new("RGB", (96, 64), "white")
    ImageDraw.Draw(image).polygon([(48, 6), (76, 32), (58, 32), (58, 58), (38, 58), (38, 32), (20, 32)], "#404040")
    return image


def arrow_files() -> dict[str, bytes]:
    """The arrow, as five programs might save it."""
    exif, grey = Image.Exif(), np.asarray(arrow().convert("L"))
    exif[0x0112] = 6  # orientation: turn it clockwise to view it
    cut_out = np.where(grey[..., None] < 255, [64, 64, 64, 255], 0).astype(np.uint8)
    indexed = Image.frombytes("P", arrow().size, (grey < 255).tobytes())
    indexed.putpalette([0, 0, 0, 64, 64, 64])
    return {
        "from a phone": saved(arrow().rotate(90, expand=True), "JPEG", exif=exif, quality=95),
        "transparent": saved(Image.fromarray(cut_out)),
        "palette": saved(indexed, "GIF", transparency=0),
        "16 bits": saved(Image.fromarray(grey.astype(np.uint16) * 257)),
        "CMYK": saved(arrow().convert("CMYK"), "JPEG", quality=95),
    }


@contextmanager
def file_server(files: Mapping[str, bytes]) -> Iterator[Any]:
    """A server on a loopback `port` that notes the paths it is `asked` for.

    Besides `files`, it has /redirect?ADDRESS, and /drip, which sends a byte now and then and never ends.
    """
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            server.asked.append(self.path)
            path, _, target = self.path.partition("?")
            self.send_response(302 if path == "/redirect" else 200 if path in (*files, "/drip") else 404)
            self.send_header("location", target or "/redirect")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(files.get(path, b""))
                while path == "/drip" and not closing.wait(0.05):
                    self.wfile.write(b".")

        def log_message(self, *_: Any) -> None:
            pass

    server: Any = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.port, server.asked = server.server_address[1], []
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield server
    finally:
        closing.set()
        server.shutdown()
        server.server_close()


@functools.cache
def tiny_seer(family: str) -> str:
    """The folder of a random "idefics3" or "qwen2_5_vl", with a tokenizer and an image processor."""
    hf.logging.disable_progress_bar()
    folder, tokenizer = Path(_folders.name, family), tiny_tokenizer(500)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL[family]})
    tokenizer.chat_template = CHAT.replace("PLACEHOLDER", PLACEHOLDERS[family])
    ids, tower = tokenizer.convert_tokens_to_ids(SPECIAL[family]), {"hidden_size": 32, "intermediate_size": 48}
    tower |= {"patch_size": 4, "initializer_range": 0.2}
    if family == "idefics3":
        tower |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 24}
        config = hf.Idefics3Config(text_config=SHAPE | {"model_type": "llama"}, vision_config=tower, pad_token_id=0)
        processor = Idefics3ImageProcessorPil(size={"longest_edge": 48}, max_image_size={"longest_edge": 24})
    else:
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "window_size": 16, "fullatt_block_indexes": [1]}
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        config = hf.Qwen2_5_VLConfig(text_config=SHAPE | {"rope_parameters": rope}, vision_config=tower)
        _, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id = ids
        processor = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    config.image_token_id = ids[0]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide a forgotten one
                parameter += 0.2 * torch.randn_like(parameter)
            elif "connector" in name or "lm_head" in name:
                parameter.normal_(0, 0.2 if "lm_head" in name else 0.02)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return str(folder)


@functools.cache
def parts_of(model: str) -> tuple[Any, Any, Any]:
    """A checkpoint as transformers runs it, its tokenizer and its image processor."""
    hf.logging.disable_progress_bar()
    oracle = hf.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).eval()
    kind = Idefics3ImageProcessorPil if oracle.config.model_type == "idefics3" else Qwen2VLImageProcessorPil
    return oracle, hf.AutoTokenizer.from_pretrained(model), kind.from_pretrained(model)


def spelt_out(model: str, text: str, images: list[Image.Image], **settings: Any) -> list[int]:
    """A prompt's tokens, with each placeholder repeated as transformers' processor would."""
    oracle, tokenizer, processor = parts_of(model)
    if oracle.config.model_type == "idefics3":
        whole = hf.Idefics3Processor(processor, tokenizer, image_seq_len=oracle.model.image_seq_len)
        return whole(text=text, images=images or None, **settings)["input_ids"][0]
    first, *rest = text.split("<|image_pad|>")  # Qwen's processor cannot be built without torchvision
    counts = [int(processor(image, **settings)["image_grid_thw"].prod()) // 4 for image in images]
    return tokenizer.encode(first + "".join("<|image_pad|>" * n + after for n, after in zip(counts, rest, strict=True)))


@torch.no_grad()
def logits_by_transformers(model: str, tokens: list[int], images: list[Image.Image], **settings: Any) -> torch.Tensor:
    """The oracle's logits after each token: (tokens, vocabulary)."""
    return parts_of(model)[0](**inputs_for(model, tokens, images, **settings)).logits[0]


def inputs_for(model: str, tokens: list[int], images: list[Image.Image], **settings: Any) -> dict[str, torch.Tensor]:
    """What the oracle takes. Placeholders beyond the pictures' own, which a model has generated, are not allowed."""
    oracle, _, processor = parts_of(model)
    inputs, tiled = {"input_ids": torch.tensor([tokens])}, oracle.config.model_type == "idefics3"
    if images:
        inputs |= processor([images] if tiled else images, return_tensors="pt", **settings)
    if not tiled:
        oracle.model.rope_deltas = None  # it remembers the last prompt's
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == oracle.config.image_token_id).int()
    return inputs


@torch.no_grad()
def seen_by_transformers(model: str, prompt: list[int], images: list[Any], count: int, **settings: Any) -> list[int]:
    """The oracle's `count` most likely next tokens, one after another, with no end token."""
    oracle, inputs, output = parts_of(model)[0], inputs_for(model, prompt, images, **settings), []
    for _ in range(count):
        result = oracle(**inputs, use_cache=True)
        inputs = {"input_ids": result.logits[:, -1:].argmax(-1), "past_key_values": result.past_key_values}
        output.append(int(inputs["input_ids"]))
    return output


def ask_about(model: str, name: str, images: list[Image.Image], max_tokens: int = 8) -> Request:
    """A request for the core that shows these images, made without the engine's front end."""
    oracle, _, processor = parts_of(model)
    placeholders = " and ".join([PLACEHOLDERS[oracle.config.model_type]] * len(images))
    request = Request(name, spelt_out(model, f"Look here: {placeholders} What is it?", images), max_tokens)
    places = [place for place, token in enumerate(request.prompt) if token == oracle.config.image_token_id]
    mean, deviation = np.array(processor.image_mean), np.array(processor.image_std)
    for image in images:
        made = processor(image, do_rescale=False, do_normalize=False, return_tensors="np")
        if "image_grid_thw" in made:
            pixels, grid = made["pixel_values"], (made["image_grid_thw"][0, 1:] // 2).tolist()
        else:
            pixels, grid = made["pixel_values"][0], [len(made["pixel_values"][0]), oracle.model.image_seq_len]
        data, count = pixels.astype(np.uint8).tobytes(), grid[0] * grid[1]
        digest, own, places = hashlib.sha256(data).hexdigest(), places[:count], places[count:]
        levels = (1 / (255 * deviation)).tolist(), (-mean / deviation).tolist()
        request.pictures.append(Picture(digest, data, list(pixels.shape), *levels, grid, own))
        request.marks |= {page: request.marks.get(page, "") + digest for page in {place // PAGE for place in own}}
    return request


def answers(core: Any, requests: list[Request]) -> dict[str, list[int]]:
    """Run requests together, and give each one's tokens."""
    tokens: dict[str, list[int]] = {request.id: [] for request in requests}
    for request in requests:
        core.add(request)
    while core.busy:
        for update in core.step():
            assert not update.error, update.error
            tokens[update.request_id] += update.tokens
    return tokens
