"""The docs keep in step with the code."""

import re

import pytest

import ascend_device_plugin as plugin
from testbed.driver import PROJECT

SOURCE = (PROJECT / "ascend_device_plugin.py").read_text()
PAGES = [*PROJECT.glob("README*.md"), *sorted(PROJECT.glob("docs/*.md"))]


def quoted(page, pattern):
    return set(re.findall(f"`({pattern})`", (PROJECT / "docs" / page).read_text()))


def test_flags():
    assert quoted("reference.md", r"--\w+") == {f"--{name}" for name in [*plugin.FLAGS, *plugin.IGNORED_FLAGS]}


def test_config_keys():
    parsers = SOURCE[SOURCE.index("def parse_model") : SOURCE.index("def choose_model")]
    keys = set(re.findall(r'\["([\w-]+)"\]', parsers))
    assert len(keys) > 10
    assert keys <= quoted("configuration.md", r"[\w-]+")


def test_metrics():
    assert quoted("monitoring.md", r"(?:hami|npu_chip|ascend_device)_\w+") == set(plugin.METRICS)


def test_event_reasons():
    reasons = set(re.findall(r'announce\(\s*"\w+", "(\w+)"', SOURCE))
    assert quoted("monitoring.md", "(?!Ascend)[A-Z][A-Za-z]+") == reasons


def test_outcomes():
    outcomes = set(re.findall(r'(?:Refusal\(\s*|outcome, message = )"(\w+)"', SOURCE))
    assert {"granted", *outcomes} == set(plugin.OUTCOMES)
    assert outcomes <= quoted("troubleshooting.md", r"\w+")


def test_map_of_the_module():
    rows = re.findall(r"^\|[ a-z]+\| ([A-Z][\w ]+) \|", (PROJECT / "docs/design.md").read_text(), re.MULTILINE)
    assert rows == re.findall(r"^# --- (.+) ---$", SOURCE, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_examples_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)]
    examples = re.findall(r"examples/[\w.-]+\w", page.read_text())
    assert [example for example in examples if not (PROJECT / example).exists()] == []
