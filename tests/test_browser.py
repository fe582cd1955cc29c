"""The built book in Chromium, with the network blocked."""

import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import sync_playwright

from tests.support.shared import need

ROOT = Path(__file__).parents[1]
HTML = ROOT / "_build" / "html"
SOURCES = [*ROOT.glob("book/*.md"), *ROOT.glob("notebooks/*.ipynb")]
PAGES = sorted(path.relative_to(ROOT).with_suffix(".html").as_posix() for path in SOURCES)


@pytest.fixture(scope="module")
def browser():
    """A phone-sized browser that reaches only the book, and the book's address."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    need(program and HTML.exists(), "Chromium, and the book from `make book`")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=HTML)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        chromium = playwright.chromium.launch(executable_path=program)
        context = chromium.new_context(viewport={"width": 375, "height": 700})
        address = f"http://127.0.0.1:{server.server_port}/"
        context.route(lambda url: not url.startswith(address), lambda route: route.abort())
        yield context, address
        server.shutdown()


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_whole(name, browser):
    context, address = browser
    page, failures = context.new_page(), []
    page.on("requestfailed", lambda request: failures.append(request.url))
    page.on("response", lambda response: response.ok or failures.append(response.url))
    page.goto(address + name)
    if formulas := page.locator("article .math").count():
        page.wait_for_function("window.MathJax?.startup?.promise?.then(() => true)")
        assert page.locator("article .math mjx-container > svg").count() == formulas
        assert page.locator("[data-mml-node=merror], article svg [fill=red]").count() == 0
    assert failures == []
    assert page.evaluate("[...document.images].filter(i => !i.naturalWidth || !i.alt)") == []
    assert "{glue" not in (text := page.inner_text("article")) and "$$" not in text

    # Only what can be scrolled on its own may be wider than the screen.
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (
        page.evaluate("(a => a.scrollWidth - a.clientWidth)(document.querySelector('article'))")
        <= 1
    )

    links = page.evaluate("[...document.querySelectorAll('a[href]')].map(a => a.href)")
    for link in {link for link in links if link.startswith(address)}:
        url = urlsplit(link)
        target = HTML / unquote(url.path[1:])
        assert target.is_file(), link
        assert not url.fragment or f'id="{unquote(url.fragment)}"' in target.read_text("utf-8"), (
            link
        )
    assert name.startswith("book") or any(link.endswith(".ipynb") for link in links)
    page.close()


def test_search_finds_a_chapter(browser):
    context, address = browser
    page = context.new_page()
    page.goto(address + "search.html?q=Isomap")
    page.wait_for_selector("#search-results a[href*='embeddings']")
    assert "eigenvectors draw a map" in page.inner_text("#search-results")
