"""The docs keep in step with the code."""

import re

import pytest

import ascend_device_plugin as plugin
from testbed.driver import PROJECT

SOURCE = (PROJECT / "ascend_device_plugin.py").read_text()
PAGES = [*PROJECT.glob("README*.md"), *sorted(PROJECT.glob("docs/**/*.md"))]


def quoted(page, pattern):
    return set(re.findall(f"`({pattern})`", (PROJECT / "docs" / page).read_text()))


def test_flags():
    assert quoted("reference.md", r"--\w+") == {f"--{flag.name}" for flag in plugin.ALL_FLAGS} - {plugin.SEARCH_FLAG}


def test_default_fault_codes():
    listed = re.findall(r"\b[0-9A-F]{8}\b(?!`)", (PROJECT / "docs/maintenance.md").read_text())
    assert listed == plugin.DEFAULT_IGNORED_FAULT_CODES.split(",")


def test_config_keys():
    parsers = SOURCE[SOURCE.index("def parse_model") : SOURCE.index("def list_key_mistakes")]
    keys = set(re.findall(r'\["([\w-]+)"\]', parsers))
    assert len(keys) > 10
    assert keys <= quoted("configuration.md", r"[\w-]+")


def test_metrics():
    assert quoted("monitoring.md", r"(?:hami|npu_chip|ascend_device)_\w+") == set(plugin.METRICS)


def test_event_reasons():
    reasons = set(re.findall(r'events\.(?:warning|normal)[(,]\s*"(\w+)"', SOURCE))
    assert quoted("monitoring.md", "(?!Ascend)[A-Z][A-Za-z]+") == reasons


def test_outcomes():
    assert {outcome.value for outcome in plugin.Outcome} - quoted("troubleshooting.md", r"\w+") == {"granted"}


def test_map_of_the_module():
    section = (PROJECT / "docs/design.md").read_text().partition("## Map of the module")[2].partition("\n## ")[0]
    rows = re.findall(r"^\|[ a-z]+\| ([A-Z][\w -]+) \|", section, re.MULTILINE)
    assert rows == re.findall(r"^# --- (.+) ---$", SOURCE, re.MULTILINE)


def test_classes_in_the_design_exist():
    assert quoted("design.md", r"(?!Get|Retry)[A-Z][A-Za-z]+") <= set(vars(plugin))


@pytest.mark.parametrize("page", sorted(PROJECT.glob("docs/zh/*.md")), ids=lambda page: page.name)
def test_translation_has_the_same_commands_and_sections(page):
    def outline(text):
        blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        commands = [line.partition("# ")[0].strip() for line in blocks.splitlines()]
        return list(filter(None, commands)), re.findall(r"^(##+) ", text, re.MULTILINE), text.count("\n|")

    assert outline(page.read_text()) == outline((PROJECT / "docs" / page.name).read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_and_examples_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)]
    examples = re.findall(r"examples/[\w.-]+\w", page.read_text())
    assert [example for example in examples if not (PROJECT / example).exists()] == []
