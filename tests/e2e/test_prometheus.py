"""A real Prometheus reads the metrics and answers HAMi-WebUI's queries."""

import json
import subprocess
import urllib.parse

from testbed.driver import PROJECT
from testbed.process import Process, run, until
from testbed.rig import fetch

RULES = PROJECT / "examples/alerts.yaml"


def query(expression):
    status, body = fetch("http://127.0.0.1:9090/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
    return json.loads(body)["data"]["result"] if status == 200 else []


def test_promtool_accepts_rules_and_exposition_and_the_queries_give_the_simulated_figures(cluster, tmp_path):
    assert "SUCCESS: 4 rules found" in run("promtool", "check", "rules", RULES)
    cluster.driver.set(3, used_mib=12345, utilization=66, celsius=58, deciwatts=1234)
    cluster.driver.set(5, health=2)
    cluster.launch_plugin("--npu_exporter_metrics")
    until(lambda: cluster.allocatable("Ascend910B3") == 28)
    cluster.assign("job", cluster.driver.ask(3, template="vir05_1c_16g"))
    cluster.wait_for_pod("job")
    exposition = fetch("http://127.0.0.1:9395/metrics")[1]
    lint = subprocess.run(["promtool", "check", "metrics"], input=exposition, capture_output=True, text=True)
    assert (lint.returncode, lint.stderr) == (0, "")

    scrape = {"job_name": "plugin", "static_configs": [{"targets": ["127.0.0.1:9395"]}]}
    timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config = {"global": timing, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--config.file=config.json", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:9090"]
    prometheus = Process(["prometheus", *flags], tmp_path / "log")
    try:
        health = until(lambda: query('npu_chip_info_health_status{node="npu-node-a"}'), 60)
        assert {int(s["metric"]["id"]): (s["metric"]["vdie_id"], s["value"][1]) for s in health} == {
            n: (cluster.driver.uuid(n), str(int(n != 5))) for n in range(8)
        }
        figures = {"hbm_used_memory": 12345, "hbm_total_memory": 65536, "utilization": 66, "temperature": 58}
        for name, value in {**figures, "power": 123.4}.items():
            assert query(f'avg(npu_chip_info_{name}{{vdie_id="{cluster.driver.uuid(3)}"}})')[0]["value"][1] == str(
                value
            )
        assert query('hami_vgpu_memory_limit_bytes{pod="job"}')[0]["value"][1] == str(16384 << 20)
        alerts = until(lambda: query("ALERTS"))
        assert [(alert["metric"]["alertname"], alert["metric"]["id"]) for alert in alerts] == [
            ("AscendChipFenced", "5")
        ]
    finally:
        prometheus.stop()
