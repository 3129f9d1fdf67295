"""The site: every chapter and page has a place in it, and what `make book` built works in a browser."""

import re
import threading
from functools import cache, partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from browser import CHROMIUM, Tab, chromium
from serving import ROOT

SITE = ROOT / "_site"
built = pytest.mark.skipif(not SITE.exists(), reason="`make book` has not been run")
in_browser = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium")


@pytest.fixture
def build_site(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return pytest.importorskip("build_site")


def test_the_sidebar_has_every_chapter_in_order_and_every_page_once(build_site):
    listed = [page["href"] for entry in build_site.sidebar(ROOT) for page in entry.get("contents", [entry])]
    chapters = [f"nbs/{path.name}" for path in sorted(ROOT.glob("nbs/[0-9]*.ipynb"))]
    assert [name for name in listed if re.match(r"nbs/\d", name)] == chapters
    pages = sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
    assert sorted(name for name in listed if name.startswith("docs/")) == pages


def test_an_exported_cell_keeps_its_code_and_names_its_file(build_site):
    sources = [cell.source for cell in build_site.chapter_page(ROOT / "nbs/21_radix.ipynb").cells]
    [cell] = [source for source in sources if "class PrefixLedger" in source]
    assert cell.startswith("#| classes: exported\n#| filename: engine/kvcache/radix.py\n")
    assert not any(re.search(r"^#\| (exports|default_exp)", source, re.MULTILINE) for source in sources)


@cache
class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links = set(), set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.ids |= {value for name, value in attrs if name == "id"}
        self.links |= {value for name, value in attrs if name in ("href", "src") and value}


def pages():
    return sorted(path for path in SITE.rglob("*.html") if "site_libs" not in path.parts)


@built
def test_every_link_within_the_site_leads_somewhere():
    broken = []
    for page in pages():
        for link in (urlsplit(each) for each in Page(page).links):
            if not link.scheme:
                target = (page.parent / unquote(link.path)).resolve() if link.path else page
                anchored = not link.fragment or (target.exists() and unquote(link.fragment) in Page(target).ids)
                if not target.exists() or not anchored or target.suffix in (".md", ".ipynb"):
                    broken.append(f"{page.name}: {link.geturl()}")
    assert len(pages()) > len(list(ROOT.glob("nbs/*.ipynb"))) and not broken


@pytest.fixture(scope="module")
def visit():
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=SITE)) as server, chromium() as browser:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        tab = Tab(browser)

        def go(page, width):
            tab.resize(width, 800)
            tab.open(url := f"http://127.0.0.1:{server.server_port}/{page.relative_to(SITE)}")
            tab.until(f"location.href === '{url}' && document.readyState === 'complete'")
            return tab

        yield go
        server.shutdown()


FAULTS = {
    "scrolls sideways": "document.documentElement.scrollWidth > document.documentElement.clientWidth",
    "has a broken picture": "[...document.images].some((image) => !image.naturalWidth)",
    "has a formula that was not set": "!!document.querySelector('merror, span.math')",
}


@built
@in_browser
@pytest.mark.slow
def test_every_page_is_whole_on_a_phone(visit):
    faults = []
    for page in pages():
        tab = visit(page, 375)
        faults += [f"{page.name} {fault}" for fault, script in FAULTS.items() if tab.run(script)]
    asked = {event["request"]["url"] for event in tab.heard("Network.requestWillBeSent")}
    assert not faults and not [url for url in asked if not url.startswith(("http://127.0.0.1", "data:"))]


@built
@in_browser
def test_search_finds_a_chapter(visit):
    tab = visit(SITE / "index.html", 1400)
    tab.until("!!document.querySelector('.aa-Input')")
    tab.run("document.querySelector('.aa-Input').focus()")
    tab.send("Input.insertText", text="Gumbel")
    tab.until("[...document.querySelectorAll('.aa-Panel a')].some((link) => link.href.includes('24_sampler'))")
