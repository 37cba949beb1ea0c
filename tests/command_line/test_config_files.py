"""Config files as people save them, and what their keys mean."""

import json
import re
import textwrap

import pytest

import ascend_device_plugin as plugin
from testbed.standins.driver import PROJECT, make_chip
from tests.helpers import HEALTHY, load_config

CLEAN = (PROJECT / "config.yaml").read_text()
COMMENTED = "# 昇腾芯片配置\n" + CLEAN
MANIFEST = "apiVersion: v1\nkind: ConfigMap\ndata:\n  %s: |\n" + textwrap.indent(CLEAN, "    ")
SAVED = {
    "bom-crlf": COMMENTED.replace("\n", "\r\n").encode("utf-8-sig"),
    "gbk": COMMENTED.encode("gbk"),
    "utf-16": COMMENTED.encode("utf-16"),
    "utf-16-no-bom": COMMENTED.encode("utf-16-le"),
    "cp1252": ("# caf\xe9\n" + CLEAN).encode("cp1252"),
    "full-width": CLEAN.replace(": ", "：").replace("  ", "\xa0\xa0").encode(),
    "wide-colon-in-text": ("note: see\uff1a \u201cthe wiki\u201d\n" + CLEAN).encode(),
    "upper-keys": re.sub(r"\w+:", lambda key: key[0].upper(), CLEAN).encode(),
    "quoted-numbers": re.sub(r": (\d+)\b", r': "\1"', CLEAN).encode(),
    "configmap": (MANIFEST % "device-config.yaml").encode(),
    "second-document": ("kind: Namespace\n---\n" + MANIFEST % "ascend-config.yaml").encode(),
}


def read_models(path):
    return plugin.parse_models(plugin.read_device_config(str(path))["vnpus"])


@pytest.mark.parametrize("form", SAVED)
def test_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    (tmp_path / "saved.yaml").write_bytes(SAVED[form])
    assert read_models(tmp_path / "saved.yaml") == load_config().models


@pytest.mark.parametrize("key", ["device-config.yaml", "ascend-config.yaml"])
def test_mounted_configmap_is_read_under_either_key(tmp_path, key):
    (tmp_path / key).write_text(CLEAN)
    assert read_models(tmp_path) == load_config().models


@pytest.mark.parametrize("line", ["filterDevices：index: [7]", "filterDevices: {uuid: [A，B]}"])
def test_gbk_punctuation_does_not_lose_a_filter_in_silence(rig, line):
    rig.node_config_file.write_bytes(f"nodes:\n- name: npu-node-a\n  {line}\n".encode("gbk"))
    assert rig.launch_plugin().wait_for_log("node-config.yaml: line 3: .*UTF-8")


def test_file_past_the_limit_is_refused(tmp_path):
    (tmp_path / "big.yaml").write_text(CLEAN + "#" * (4 << 20))
    with pytest.raises(plugin.PluginError, match="big.yaml: larger than the limit of 4 MiB"):
        read_models(tmp_path / "big.yaml")


@pytest.mark.parametrize(
    ("names", "filtered"),
    [
        (["npu-*"], 0),
        (["npu-b-*", "npu-node-?"], 1),
        (["npu-*", "npu-node-a"], 1),
        (["npu-node-[ab]", "*"], 0),
        (["node-*", "npu-node"], None),
    ],
)
def test_node_config_entry_is_chosen_by_exact_name_or_else_by_the_first_pattern(rig, names, filtered):
    entries = [{"name": name, "filterDevices": {"index": [card]}} for card, name in enumerate(names)]
    rig.node_config_file.write_text(json.dumps({"nodes": entries}))
    rig.start_plugin()
    assert [n for n in range(8) if rig.offer(n) != HEALTHY] == ([] if filtered is None else [filtered])


@pytest.mark.parametrize(("name", "memory_mib"), [("910B1", 65536), ("910B2C", 65536), ("Ascend950PR", 131072)])
def test_shipped_config_serves_the_chips_that_hami_lacks_as_whole_chips(make_rig, name, memory_mib):
    rig = make_rig([make_chip(name, 0, 0, hbm_mib=memory_mib)])
    rig.start_plugin()
    assert [(entry["count"], entry["devmem"]) for entry in rig.report()] == [(1, memory_mib)]
    assert rig.run_pod("job", rig.ask(0, quota_mib=memory_mib), mode="template") == [{"ASCEND_VISIBLE_DEVICES": "0"}]
