"""The docs keep in step with the code."""

import ast
import re

import pytest
import yaml

import ascend_device_plugin as plugin
from testbed.standins.driver import PROJECT
from tests.e2e import procedures

SOURCE = (PROJECT / "ascend_device_plugin.py").read_text()
MANUAL = [*sorted(PROJECT.glob("README*.md")), *sorted(PROJECT.glob("docs/**/*.md"))]
PAGES = [*MANUAL, PROJECT / "CHANGELOG.md"]


def read_page(page, section=""):
    text = (PROJECT / "docs" / page).read_text()
    return text.partition(f"## {section}\n")[2].partition("\n## ")[0] if section else text


def quoted(page, pattern, section=""):
    return set(re.findall(f"`({pattern})`", read_page(page, section)))


def test_flags():
    assert quoted("reference.md", r"--\w+") == {f"--{flag.name}" for flag in plugin.ALL_FLAGS} - {plugin.SEARCH_FLAG}


@pytest.mark.parametrize("page", ["operations.md", "zh/operations.md"])
def test_default_fault_codes(page):
    listed = re.findall(r"\b[0-9A-F]{8}\b(?!`)", read_page(page))
    assert listed == plugin.DEFAULT_IGNORED_FAULT_CODES.split(",")


def test_config_keys():
    parsers = SOURCE[SOURCE.index("def parse_model") : SOURCE.index("# --- Chips ---")]
    keys = set(re.findall(r'\["([\w-]+)"\]', parsers))
    assert len(keys) > 10
    assert keys <= quoted("configuration.md", r"[\w-]+")


def test_metrics():
    assert quoted("monitoring.md", r"(?:hami|npu_chip|container_npu|ascend_device)_\w+") == set(plugin.METRICS)


def test_event_reasons():
    reasons = set(re.findall(r'\.(?:warning|normal|warn_pod|_announce)[(,]\s*(?:entry, )?"([A-Z]\w+)"', SOURCE))
    assert quoted("monitoring.md", "(?!Ascend)[A-Z][A-Za-z]+") == reasons


def test_alerts():
    alerts = re.findall(r"alert: (\w+)", (PROJECT / "examples/alerts.yaml").read_text())
    assert quoted("monitoring.md", r"Ascend\w+", "Alerts") == set(alerts)


def test_chart_values():
    values = yaml.safe_load((PROJECT / "charts/ascend-device-plugin/values.yaml").read_text())
    assert quoted("reference.md", "[a-zA-Z]+", "Chart values") == set(values)


def test_exit_codes():
    codes = re.findall(r"^\| (\d) \|", read_page("reference.md", "Signals and exit codes"), re.MULTILINE)
    assert list(map(int, codes)) == list(plugin.ExitCode)


@pytest.mark.parametrize("page", ["troubleshooting.md", "zh/troubleshooting.md"])
def test_messages_to_look_for_are_the_daemons(page):
    constants = [node.value for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.Constant)]
    texts = "\n".join(value for value in constants if isinstance(value, str))
    first_cells = "".join(re.findall(r"^\|[^|]+", read_page(page), re.MULTILINE))
    phrases = [text for text in re.findall("`([^`]+)`", first_cells) if " " in text]
    assert len(phrases) > 30
    assert [phrase for phrase in phrases if phrase not in texts] == []


def test_procedures_are_those_that_the_cluster_tests_run():
    def squeeze(text):
        return " ".join(text.replace("\\\n", "").split())

    manual = squeeze("".join(page.read_text() for page in PROJECT.glob("docs/*.md")))
    commands = {name: text for name, text in vars(procedures).items() if name.isupper() and " " in str(text)}
    assert len(commands) > 10
    assert [name for name, text in commands.items() if squeeze(text) not in manual] == []


def test_outcomes():
    assert {outcome.value for outcome in plugin.Outcome} - quoted("troubleshooting.md", r"\w+") == {"granted"}


@pytest.mark.parametrize(
    "page", [PROJECT / "README_cn.md", *sorted(PROJECT.glob("docs/zh/*.md"))], ids=lambda page: page.name
)
def test_translation_has_the_same_commands_and_sections(page):
    def outline(text):
        blocks = "".join(re.findall(r"```(?:sh|text)\n(.*?)```", text, re.DOTALL))
        commands = [line.partition("# ")[0].strip() for line in blocks.splitlines()]
        return list(filter(None, commands)), re.findall(r"^(##+) ", text, re.MULTILINE), text.count("\n|")

    original = PROJECT / ("README.md" if page.parent == PROJECT else f"docs/{page.name}")
    assert outline(page.read_text()) == outline(original.read_text())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(PROJECT)))
def test_links_and_examples_exist(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)]
    examples = re.findall(r"examples/[\w.-]+\w", page.read_text())
    assert [example for example in examples if not (PROJECT / example).exists()] == []


def test_only_the_changelog_names_other_releases():
    releases = re.findall(r"^## (.*)", (PROJECT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert releases[0] == plugin.__version__
    named = re.findall(r"(?<![\d.])0\.\d+\.\d+", "".join(page.read_text() for page in MANUAL))
    assert set(named) == {plugin.__version__}


def test_pages_that_the_module_and_the_manifests_name_exist():
    patterns = ("ascend_device_plugin.py", "Makefile", "Dockerfile", "*.yaml", "examples/*", "charts/*/*.yaml")
    text = "".join(path.read_text() for pattern in patterns for path in PROJECT.glob(pattern))
    pages = set(re.findall(r"docs/[\w-]+\.md", text))
    assert "docs/reference.md" in pages
    assert [page for page in pages if not (PROJECT / page).exists()] == []
