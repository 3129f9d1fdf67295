"""Opening and fetching images. Every address here leads to a server that the test has started on loopback."""

import base64
import io
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from book.pictures import arrow, arrow_files, data_url, file_server, saved
from engine import images
from engine.images import open_image

PNG, LISTED = saved(arrow()), {"127.0.0.1"}


def turned(orientation, undo):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return saved(arrow().transpose(undo), exif=exif)


def files():
    grey, ink = arrow().convert("L"), ImageOps.invert(arrow().convert("L")).point(lambda value: 255 * bool(value))
    deep = (np.asarray(grey).astype(np.uint16) * 257).astype(">u2")
    keyed = Image.composite(arrow(), Image.new("RGB", arrow().size, "magenta"), ink)
    return arrow_files() | {
        **{kind: saved(arrow(), kind) for kind in ["PNG", "BMP", "TIFF", "GIF"]},
        "webp": saved(arrow(), "WEBP", lossless=True),
        "progressive": saved(arrow(), "JPEG", progressive=True, quality=95),
        "grey": saved(grey),
        "grey with alpha": saved(Image.merge("LA", [Image.new("L", grey.size, 64), ink])),
        "colour key": saved(keyed, transparency=(255, 0, 255)),
        "big-endian tiff": saved(Image.frombytes("I;16B", grey.size, deep.tobytes()), "TIFF"),
        "animated": saved(arrow(), "GIF", save_all=True, append_images=[Image.new("RGB", grey.size)]),
        "upside down": turned(3, Image.Transpose.ROTATE_180),
        "turned left": turned(8, Image.Transpose.ROTATE_270),
    }


@pytest.mark.parametrize("name", files())
def test_a_file_as_people_save_it_looks_as_it_did_to_them(name):
    file = files()[name]
    for source in (file, data_url(file), Image.open(io.BytesIO(file))):
        image = open_image(source)
        assert (image.mode, image.size) == ("RGB", arrow().size)
        assert np.abs(np.asarray(image, float) - np.asarray(arrow())).mean() < 1


def test_data_urls_as_tools_write_them():
    wrapped = base64.encodebytes(PNG).decode()  # with a line break every 76 characters
    for url in [f"data:image/png;base64,{wrapped}", f"DATA:;BASE64,{wrapped}", data_url(PNG, "image/jpeg")]:
        assert open_image(url).tobytes() == arrow().tobytes()


@pytest.mark.parametrize(
    "rewrite",
    [quote, lambda data: data.rstrip("="), lambda data: data.translate(str.maketrans("+/", "-_"))],
    ids=["percent signs", "no padding", "the alphabet for URLs"],
)
def test_data_urls_in_other_spellings(rewrite):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), np.uint8))
    plain = base64.b64encode(saved(noise, "BMP") + b"\0").decode()
    assert rewrite(plain) != plain
    assert open_image(f"data:image/bmp;base64,{rewrite(plain)}").tobytes() == noise.tobytes()


def test_low_detail_shrinks_a_copy():
    large = Image.new("RGB", (2048, 1024))
    assert open_image({"url": large, "detail": "low"}).size == (512, 256)
    assert open_image({"url": large, "detail": "high"}).size == large.size == (2048, 1024)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "damaged"),
        (b"<svg></svg>", "none of the formats"),
        (saved(arrow(), "EPS"), "none of the formats"),
        (PNG[: len(PNG) // 2], "truncated"),
        (saved(Image.new("1", (9000, 9000))), "9000 x 9000"),
        (saved(arrow().convert("F"), "TIFF"), "floating-point"),
        ("data:image/png,abc", "must be in base64"),
        (base64.b64encode(PNG).decode(), "Give a data URL"),
        ({"url": PNG, "detail": "some"}, "detail must be"),
        ({"uri": PNG}, "Give a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, message):
    with pytest.raises((ValueError, OSError), match=message):
        open_image(source)


def test_the_servers_own_files_are_never_read(tmp_path):
    (path := tmp_path / "arrow.png").write_bytes(PNG)
    for source in (str(path), path.as_uri()):
        with pytest.raises(ValueError, match="Give a data URL"):
            open_image(source, LISTED)


@pytest.fixture
def site():
    with file_server({"/a.png": PNG}) as site:
        site.listed, site.unlisted = f"http://127.0.0.1:{site.port}", f"http://localhost:{site.port}"
        yield site


def test_a_listed_host_is_fetched_through_redirects(site):
    for path in ["/a.png", "/redirect?/a.png", f"/redirect?{site.listed}/a.png"]:
        assert open_image(site.listed + path, LISTED).tobytes() == arrow().tobytes()


def test_a_signed_address_is_sent_as_it_was_written(site):
    signed = "/a.png?key=me%2F2026%3A1&signature=a%2Bb%7E%3D"
    for path, sent in [(signed, signed), (f"/redirect?{signed}", signed), ("/a.png?é a#top", "/a.png?%C3%A9%20a")]:
        open_image(site.listed + path, LISTED)
        assert site.asked[-1] == sent


def test_a_host_is_known_in_any_spelling():
    hosts = {"HTTP://Images.Invalid": "images.invalid", " http://bücher.invalid:81/": "xn--bcher-kva.invalid"}
    for address, host in (hosts | {"http://[::1]:81/a": "::1"}).items():
        assert images.check_address(images.as_written(address), {host}).raw_host == host  # nothing is fetched


def test_other_hosts_are_never_asked(site):
    for address, hosts in [
        (f"{site.listed}/a.png", set()),
        (f"{site.unlisted}/a.png", LISTED),
        (f"http://127.0.0.1@localhost:{site.port}/a.png", LISTED),
        (f"{site.listed}/redirect?{site.unlisted}/a.png", LISTED),
        (f"{site.listed}/redirect?//localhost:{site.port}/a.png", LISTED),
    ]:
        with pytest.raises(ValueError, match="not in allowed_media_domains"):
            open_image(address, hosts)
    assert [path.partition("?")[0] for path in site.asked] == ["/redirect"] * 2


@pytest.mark.parametrize(
    ("path", "limits", "message"),
    [
        ("/absent", {}, "status 404"),
        ("/redirect", {}, "redirected more than 5"),
        ("/a.png", {"MAX_BYTES": len(PNG) - 1}, "larger than"),
        ("/drip", {"MAX_SECONDS": 0.3}, "did not arrive"),
    ],
)
def test_a_transfer_has_limits(site, monkeypatch, path, limits, message):
    for name, value in limits.items():
        monkeypatch.setattr(images, name, value)
    with pytest.raises(ValueError, match=message):
        open_image(site.listed + path, LISTED)
