"""Runs the manual's Python samples, and follows its links."""

import re
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def samples(page):
    """Padded, so that a traceback shows the page's own lines."""
    text = read(page)
    return [
        "\n" * text.count("\n", 0, block.start("code")) + block["code"]
        for block in FENCED.finditer(text)
        if block["language"] == "python"
    ]


def prose(page):
    return FENCED.sub("", read(page))


def anchors(page):
    """GitHub's names for the headings. It numbers those that repeat."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.+)", prose(page), re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def relative_links(page):
    without_code = re.sub(r"`[^`]*`", "", prose(page))
    return re.findall(r"\]\((?!\w+:)([^)\s]+)", without_code)


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.fixture
def _local_process_group(monkeypatch):
    """Keeps a sample's group on the loopback interface, and ends it if the sample fails."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@each_page([page for page in PAGES if samples(page)])
@pytest.mark.usefixtures("_local_process_group")
def test_samples_run(page, monkeypatch):
    # The compiler looks a function's globals up in its module.
    monkeypatch.setitem(sys.modules, "sample", program := types.ModuleType("sample"))
    for sample in samples(page):
        exec(compile(sample, page, "exec"), vars(program))


@each_page(PAGES)
def test_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / link for link in relative_links(readme)}


def test_quoted_code_is_in_the_source():
    files = [*ROOT.glob("python/**/*.py"), *ROOT.glob("tests/python/ops/*.py")]
    source = "".join(map(read, files))
    blocks = [block for page in PAGES for block in FENCED.finditer(read(page))]
    quoted = [block["code"] for block in blocks if block["language"] == "py"]
    assert quoted
    assert [code for code in quoted if code not in source] == []
