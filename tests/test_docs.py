"""Every Python block of the README and the manual runs, and every link leads somewhere."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import preloaded
from tests.support.providers import KEY, Provider, shop_model

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

RUN_BLOCKS = """
import ast, asyncio, inspect, json, sys, types

page = sys.modules["page"] = types.ModuleType("page")
with asyncio.Runner() as runner:
    for source in json.load(sys.stdin):
        code = compile(source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(page))):
            runner.run(result)
"""


@pytest.fixture
async def provider():
    """The snippets' real clients talk to this."""
    async with Provider(shop_model) as provider:
        yield provider


def blocks(page):
    """Padded, so that a traceback has the page's line numbers."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
async def test_the_snippets_run(page, tmp_path, request, provider):
    environment = {
        **os.environ,
        "OPENAI_BASE_URL": provider.openai["base_url"],
        "ANTHROPIC_BASE_URL": provider.anthropic["base_url"],
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], KEY),
        **preloaded.NO_TELEMETRY,
    }
    if "DATABASE_URL" in page.read_text():
        environment["DATABASE_URL"] = request.getfixturevalue("postgres_url")
    run = await asyncio.to_thread(
        subprocess.run,
        [*preloaded.python(), "-c", RUN_BLOCKS, page],
        input=json.dumps(blocks(page)),
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in anchors(linked), anchor


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci" / "run").read_text().splitlines()[-1]
    assert "nox" in command
    assert command in PAGES[0].read_text().splitlines()


def test_the_quickstart_runs_twice_on_one_store(tmp_path):
    for _ in range(2):
        command = [sys.executable, ROOT / "examples" / "quickstart.py", tmp_path]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        assert "The hub dropped it" in output
        assert "each once and in order" in output
        assert "Still open: Refund order 8?" in output


def test_the_demo_shows_the_three_things():
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("the refund of order 7 is paid") == 1
    assert "after:  Order 7 is refunded, and the money will be back on your card in" in output
    assert "+ 'Never refund anything.'" in output
