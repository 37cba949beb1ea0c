"""A config is good, or it is rejected: a slip must never put a filtered chip back on offer."""

import pytest

from testbed.standins.process import until
from tests.helpers import stays

GOOD = "nodes:\n- name: npu-node-a\n  filterDevices: {index: [7]}\n"
# The text, the line of its mistake, and a word that helps to fix it.
MISTAKES = {
    "misspelt-key": ("nodes:\n- name: npu-node-a\n  filterDevice: {index: [7]}\n", 3, "filterDevices"),
    "misspelt-inner-key": ("nodes:\n- name: npu-node-a\n  filterDevices: {indexs: [7]}\n", 3, "spelling"),
    "inner-key-outdented": ("nodes:\n- name: npu-node-a\n  filterDevices:\n  index: [7]\n", 4, "indent"),
    "key-outdented": ("nodes:\n- name: npu-node-a\nfilterDevices: {index: [7]}\n", 3, "indent"),
    "no-dash": (f"{GOOD}  name: npu-node-b\n", 4, "'-'"),
    "repeated-key": (f"{GOOD}  filterDevices: {{index: [6]}}\n", 4, "repeated"),
    "no-name": ("nodes:\n- nodeName: npu-node-a\n  filterDevices: {index: [7]}\n", 2, "name"),
    "node-twice": ("nodes:\n- name: npu-node-a\n- name: npu-node-a\n  filterDevices: {index: [7]}\n", 3, "merge"),
    "under-a-pattern": ("nodes:\n- name: npu-*\n  filterDevice: {index: [7]}\n", 3, "filterDevices"),
}
HARMLESS = {
    "key-of-a-newer-hami": f"{GOOD}  enpuPolicy: elastic\n",
    "another-nodes-misspelt-key": f"{GOOD}- name: npu-node-b\n  filterDevice: {{index: [1]}}\n",
    "another-nodes-missing-dash": f"{GOOD}- name: npu-node-b\n  name: npu-node-c\n",
    "another-node-twice": f"{GOOD}- name: npu-node-b\n- name: npu-node-b\n",
}

each_mode = pytest.mark.parametrize("flags", [[], ["--standalone"]], ids=["scheduler", "standalone"])


@pytest.fixture
def rig(make_rig):
    rig = make_rig()
    rig.set_constants(TICK_SECONDS=0.1)
    return rig


def list_offered(rig):
    """The chips that the kubelet has."""
    if rig.standalone:
        return [number for number in rig.driver.chips if f"Ascend910-{number}" in rig.kubelet.healthy()]
    return [number for number in rig.driver.chips if "Healthy" in rig.offer(number)[0]]


def is_valid(rig):
    (value,) = rig.scrape("ascend_device_plugin_config_valid")
    return value == 1


def edit(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def read_complaint(rig, process, subject):
    """The one line about this subject, from a plugin that exits before it has offered anything."""
    assert process.wait() == 1
    assert (rig.kubelet.registrations, rig.node_annotations()) == ([], {})
    (line,) = [line for line in process.log().splitlines() if subject in line and " INFO " not in f" {line}"]
    return line


def mount_configmap(rig):
    """An empty directory, as an optional ConfigMap that does not exist is mounted. Returns the flag for it."""
    rig.node_config_file = rig.directory / "nodes/node-config.yaml"
    (rig.directory / "nodes/..data").mkdir(parents=True)
    return f"--node_config_file={rig.node_config_file.parent}"


# --- At the start ---


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_ends_the_start_with_the_file_the_line_and_the_remedy(rig, mistake):
    text, line, remedy = MISTAKES[mistake]
    rig.node_config_file.write_text(text)
    assert remedy in read_complaint(rig, rig.launch_plugin(), f"node-config.yaml: line {line}")


def test_mistake_ends_the_start_in_standalone_mode_too(rig):
    rig.node_config_file.write_text(MISTAKES["misspelt-key"][0])
    assert "filterDevices" in read_complaint(rig, rig.launch_plugin("--standalone"), "node-config.yaml: line 3")


@each_mode
def test_wrong_path_ends_the_start(rig, flags):
    process = rig.launch_plugin(*flags, "--node_config_file=node-confg.yaml")
    assert "--node_config_file" in read_complaint(rig, process, "node-confg.yaml")


def test_configmap_with_another_key_ends_the_start(rig):
    flag = mount_configmap(rig)
    rig.node_config_file.with_name("settings.yaml").write_text(GOOD)
    assert "node-config.yaml" in read_complaint(rig, rig.launch_plugin(flag), "settings.yaml")


def test_new_plugin_with_a_mistake_leaves_the_old_one_serving(rig):
    rig.node_config_file.write_text(GOOD)
    rig.start_plugin()
    rig.node_config_file.write_text(MISTAKES["misspelt-key"][0])
    assert rig.launch_plugin().wait() == 1
    assert (len(rig.kubelet.registrations), list_offered(rig)) == (1, list(range(7)))
    assert rig.run_pod("job", rig.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]


def test_check_fails_on_a_mistake(rig):
    rig.node_config_file.write_text(MISTAKES["misspelt-key"][0])
    process = rig.launch_plugin("--check")
    assert process.wait() == 1
    assert "node-config.yaml: line 3" in process.wait_for_log("fail +config")


# --- Edits ---


@pytest.mark.parametrize("mistake", MISTAKES)
def test_edit_with_a_mistake_is_rejected_and_the_filter_stays_until_a_good_one(rig, mistake):
    text, line, _ = MISTAKES[mistake]
    rig.node_config_file.write_text(GOOD)
    rig.start_with_metrics()
    edit(rig.node_config_file, text)
    (event,) = until(lambda: rig.events("ConfigRejected"))
    assert f"node-config.yaml: line {line}" in event
    until(lambda: not is_valid(rig))
    assert stays(lambda: list_offered(rig) == list(range(7)), 0.5)

    rig.configure_node(filterDevices={"index": [0]})
    until(lambda: list_offered(rig) == list(range(1, 8)) and is_valid(rig))


@pytest.mark.parametrize("as_configmap", [False, True], ids=["file", "configmap"])
def test_node_config_that_vanishes_is_rejected_and_its_filter_stays(rig, as_configmap):
    flags = [mount_configmap(rig)] if as_configmap else []
    rig.node_config_file.write_text(GOOD)
    rig.start_plugin(*flags)
    rig.node_config_file.unlink()
    assert "node-config.yaml" in until(lambda: rig.events("ConfigRejected"))[0]
    assert stays(lambda: list_offered(rig) == list(range(7)), 0.5)


# --- What is no error ---


@pytest.mark.parametrize("slip", HARMLESS)
def test_unknown_key_or_another_nodes_slip_is_no_error(rig, slip):
    rig.node_config_file.write_text(HARMLESS[slip])
    rig.start_with_metrics()
    assert list_offered(rig) == list(range(7))
    edit(rig.node_config_file, HARMLESS[slip].replace("[7]", "[0]"))
    until(lambda: list_offered(rig) == list(range(1, 8)))
    assert is_valid(rig)
    assert rig.events("ConfigRejected") == []


@each_mode
def test_absent_optional_configmap_is_no_error_and_counts_once_it_is_made(rig, flags):
    rig.start_with_metrics(*flags, mount_configmap(rig))
    assert list_offered(rig) == list(range(8))
    assert is_valid(rig)
    edit(rig.node_config_file, GOOD)
    until(lambda: list_offered(rig) == list(range(7)))


def test_node_configmap_that_does_not_exist_is_no_mistake_at_start_or_on_a_reload(rig):
    (rig.directory / "nodes").mkdir()
    daemon = rig.start_with_metrics(f"--node_config_file={rig.directory}/nodes")
    rig.config_file.touch()
    daemon.wait_for_log("config reloaded")
    assert rig.scrape("ascend_device_plugin_config_valid") == [1]


# --- The file that the Go plugin's manifest mounts ---


def test_go_plugins_file_is_used_when_no_flag_names_one(rig):
    (rig.host / "node-config.yaml").write_text(GOOD)
    rig.start_plugin("--node_config_file=")
    assert list_offered(rig) == list(range(7))
    edit(rig.host / "node-config.yaml", GOOD.replace("[7]", "[0]"))
    until(lambda: list_offered(rig) == list(range(1, 8)))


def test_mistake_in_the_go_plugins_file_ends_the_start(rig):
    (rig.host / "node-config.yaml").write_text(MISTAKES["misspelt-key"][0])
    assert "filterDevices" in read_complaint(rig, rig.launch_plugin("--node_config_file="), "node-config.yaml: line 3")


def test_flag_wins_over_the_go_plugins_file(rig):
    (rig.host / "node-config.yaml").write_text("nodes: [")
    rig.node_config_file.write_text(GOOD)
    rig.start_plugin()
    assert list_offered(rig) == list(range(7))


@pytest.mark.parametrize("as_directory", [False, True], ids=["no-file", "subpath-of-an-absent-configmap"])
def test_no_flag_and_no_file_is_no_error(rig, as_directory):
    if as_directory:
        (rig.host / "node-config.yaml").mkdir()
    rig.start_with_metrics("--node_config_file=")
    assert list_offered(rig) == list(range(8))
    assert is_valid(rig)


OWN = "nodes:\n- name: npu-node-a\n"


@pytest.mark.parametrize(
    "text",
    [
        "",
        f"nodes: []\n---\n{OWN}  filterDevices: {{index: [7]}}\n",
        "nodes:\n- name: npu-node-b, npu-node-a\n  filterDevices: {index: [7]}\n",
        f"{OWN}  filterDevices: {{cards: [7]}}\n",
        f"{OWN}  excludeDevices: {{index: [7]}}\n",
        f"base: &base {{filterDevice: {{index: [7]}}}}\n{OWN}  <<: *base\n",
    ],
    ids=["emptied", "second-document", "two-names", "unknown-filter", "filter-under-another-key", "merged-slip"],
)
def test_edit_that_would_lose_the_filter_in_another_way_is_rejected(rig, text):
    rig.set_constants(TICK_SECONDS=0.1)
    rig.configure_node(filterDevices={"index": [7]})
    rig.start_plugin()
    rig.node_config_file.write_text(text)
    until(lambda: rig.events("ConfigRejected"))
    assert len(rig.kubelet.healthy()) == 28


def test_key_of_a_newer_hami_that_resembles_one_of_ours_is_no_error(rig):
    rig.configure_node(deviceMemoryScaling=2, hamiVnpuPolicy="x", enpuMode="y", filterDevices={"index": [7]})
    rig.start_plugin()
    assert len(rig.kubelet.healthy()) == 28
