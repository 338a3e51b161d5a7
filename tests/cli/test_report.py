import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from tests.samples import config_of, written

NAME = "<script>$x^$&amp;</svg>名"
CONFIG = f"""
global_batch_size = 16
tpu = "v5p-8"
tables."{NAME}" = {{ vocabulary_size = 50, dim = 8 }}
features."{NAME}" = {{ table = "{NAME}", column = "x", separator = " " }}
"""
DATA = "x\n" + "1 2 3\n4\n" * 30


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key.endswith(("href", "src"))]

    def handle_data(self, text):
        self.texts.append((self.lasttag, text))


@pytest.fixture
def report(cli, tmp_path):
    def write(data, code):
        config_of(tmp_path, CONFIG)
        page = tmp_path / "report.html"
        run = cli("profile", tmp_path / "config.toml", written(tmp_path, data), "--report", page)
        assert run.code == code
        return page

    return write


def assert_whole_and_inert(page):
    assert page.tags.count("svg") == 2 and "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert {tag for tag, text in page.texts if text == NAME} == {"text", "h3", "td"}
    words = " ".join(text for _, text in page.texts)
    assert all(chart in words for chart in ("Row lengths", "each SparseCore", "the limit, 2"))


def test_the_page_has_its_charts_and_names_stay_text(report):
    html = report(DATA, 0).read_text()
    assert_whole_and_inert(Page(html))
    assert "http:" not in html and "https:" not in html


def test_bad_cells_are_shown_as_text(report):
    page = Page(report("x\n<img/src=x>\n", 1).read_text())
    assert "img" not in page.tags
    assert any("cell '<img/src=x>'" in text for _, text in page.texts)


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_reads_the_page_the_same(report, tmp_path):
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path}/browser", *offline]
    command = ["chromium", *options, "--dump-dom", report(DATA, 0).as_uri()]
    run = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert_whole_and_inert(Page(run.stdout))
