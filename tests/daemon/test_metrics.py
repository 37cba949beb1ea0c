"""/metrics. tests/e2e puts a real Prometheus in front of it."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from testbed.standins.apiserver import Fault
from testbed.standins.driver import DRIVER_VERSION, PRESETS
from testbed.standins.process import until
from testbed.standins.scheduler import Ask
from tests.allocation import SMALL, allocate, read_chips
from tests.checking import find_row, run_check, status_of
from tests.helpers import BOTH_MODES

MIB = 1 << 20
CONTAINER_SERIES = ["container_npu_utilization", "container_npu_used_memory", "container_npu_total_memory"]


def test_chips_and_containers_have_their_own_figures_also_after_a_restart(rig):
    rig.driver.set(1, fail_hbm=-8010, ddr_mib=15000, utilization=101)
    rig.start_with_metrics()
    rig.run_pod("job", rig.ask(0, init=True), rig.ask(2, template="vir05_1c_16g"), rig.ask(5, 3))
    until(lambda: rig.scrape("ascend_device_plugin_allocate_duration_seconds_bucket", le="+Inf") == [3])
    assert rig.scrape("ascend_device_plugin_allocations_total", outcome="granted") == [3]
    assert rig.scrape("ascend_device_plugin_registrations_total") == [1]
    rig.plugin.stop()
    rig.start_with_metrics()

    host = {"device_index": 2, "device_uuid": rig.driver.uuid(2), "device_type": "Ascend-"}
    assert until(lambda: rig.scrape("hami_host_gpu_memory_used_bytes", **host)) == [3002 * MIB]
    assert rig.scrape("hami_host_gpu_utilization_ratio", **host) == [7]
    assert rig.scrape("hami_host_gpu_memory_used_bytes", device_index=1) == []
    assert rig.scrape("hami_host_gpu_utilization_ratio", device_index=1) == []
    limit = "hami_vgpu_memory_limit_bytes"
    assert rig.scrape(limit, namespace="default", pod="job", container="c1") == [16384 * MIB]
    assert rig.scrape(limit, container="c2") == [65536 * MIB] * 2
    assert rig.scrape(limit, container="c2", vdevice_index=1, device_uuid=rig.driver.uuid(5)) == [65536 * MIB]
    assert rig.scrape("hami_container_device_utilization_ratio", container="c1") == [7]
    assert rig.scrape("hami_vgpu_memory_used_bytes") == rig.scrape("npu_chip_info_power") == []


def test_310p_reports_ddr_and_the_cards_power(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.driver.set(3, celsius=0x7EFF)
    rig.start_with_metrics("--npu_exporter_metrics")
    until(lambda: len(rig.scrape("npu_chip_info_power")) == 4)
    labels = {"id": 6, "vdie_id": rig.driver.uuid(6), "model_name": "310P3-Ascend-V1", "node": "npu-node-a"}
    figures = {"used_memory": 3006, "hbm_used_memory": 3006, "total_memory": 21527, "power": 93.5, "temperature": 41}
    assert {name: rig.scrape(f"npu_chip_info_{name}", **labels)[0] for name in figures} == figures
    assert rig.scrape("npu_chip_info_temperature", id=3) == []
    assert rig.scrape("hami_host_gpu_memory_used_bytes", device_index=2, device_type="Ascend-Atlas 300I Duo")


def test_soft_slice_use_is_read_and_a_hostile_file_harms_nothing(rig):
    shmem = bytearray(6200)
    for slot, used, active in [(0, 100, 1), (1, 7, 0), (63, 23, 1)]:
        struct.pack_into("<QQ", shmem, 1080 + 80 * slot + 8, used, 2 * used)
        struct.pack_into("<I", shmem, 1080 + 80 * slot + 72, active)
    (rig.directory / "elsewhere").write_bytes(shmem)
    rig.enable_soft_slicing()
    rig.start_with_metrics()
    rig.run_pod("job", rig.ask(4, 1, quota_mib=1000), *[rig.ask(0, quota_mib=10)] * 4)
    files = [
        directory / "vnpu_local_shmem" for directory in sorted(rig.host.glob("usr/local/hami-vnpu-core/containers/*"))
    ]
    files[0].write_bytes(shmem + b"fields of a later build")
    os.mkfifo(files[1])
    files[2].symlink_to(rig.directory / "elsewhere")
    files[3].write_bytes(shmem[:2000])
    files[4].mkdir()
    assert rig.scrape("hami_vgpu_memory_used_bytes") == [123, 246]
    assert rig.scrape("hami_vgpu_memory_used_bytes", device_uuid=rig.driver.uuid(1)) == [123]
    assert rig.scrape("hami_vgpu_memory_limit_bytes") == [1000 * MIB] * 2 + [10 * MIB] * 4


def test_floods_and_slow_clients_cost_no_threads_and_no_requests(rig):
    plugin = rig.start_with_metrics()
    threads = plugin.footprint()["threads"]
    with ExitStack() as clients, ThreadPoolExecutor(4) as pool:
        for _ in range(60):
            clients.enter_context(socket.create_connection(rig.metrics_endpoint)).sendall(b"GET /metr")
        assert status_of(rig, "/healthz") == 200
        flood = pool.map(lambda _: status_of(rig, "/metrics"), range(200))
        assert rig.run_pod("job", rig.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]
        assert list(flood) == [200] * 200
        assert plugin.footprint()["threads"] <= threads + 16
    assert sum("GET /api/v1/pods" in request and "Pending" not in request for request in rig.api.requests) <= 4
    assert status_of(rig, "/other") == 404


def test_idle_clients_do_not_cut_off_a_scrape_that_waits_for_the_api(rig):
    rig.start_with_metrics()
    rig.run_pod("job", rig.ask(0))
    rig.api.faults.append(Fault("GET /api/v1/pods", delay=1))
    with ExitStack() as clients, ThreadPoolExecutor() as pool:
        scrape = pool.submit(rig.scrape, "ascend_device_plugin_allocations_total", outcome="no_slot")
        until(lambda: rig.api.faults[0].times == 0)
        for _ in range(20):
            clients.enter_context(socket.create_connection(rig.metrics_endpoint))
        assert scrape.result() == [0]


def test_chip_info_joins_a_chips_names_and_a_filtered_chip_keeps_its_health(make_rig):
    rig = make_rig(PRESETS["310P Duo"])
    rig.configure_node(filterDevices={"index": [49152]})
    rig.start_with_metrics()
    labels = {"id": 3, "device_uuid": rig.driver.uuid(3), "card": 32768, "model": "310P3"}
    assert rig.scrape("ascend_device_plugin_chip_info", driver_version=DRIVER_VERSION, **labels) == [1]
    assert rig.scrape("ascend_device_plugin_chip_info") == [1] * 4
    assert rig.scrape("ascend_device_plugin_build_info", mode="scheduler") == [1]
    assert rig.scrape("ascend_device_plugin_chips_missing") == [0]
    assert rig.scrape("ascend_device_plugin_chip_healthy", id=7) == [1]
    rig.driver.set(7, health=2, codes="80E01801")
    until(lambda: rig.scrape("ascend_device_plugin_chip_healthy", id=7) == [0])
    until(lambda: rig.scrape("ascend_device_plugin_chip_fault", id=7, code="0x80E01801") == [1])


def test_config_is_not_valid_while_an_edit_is_rejected_or_the_node_config_has_a_slip(rig):
    def wait_for_validity(value):
        until(lambda: rig.scrape("ascend_device_plugin_config_valid") == [value])

    good = rig.config_file.read_text()
    rig.start_with_metrics()
    wait_for_validity(1)
    rig.config_file.write_text("vnpus: [")
    wait_for_validity(0)
    rig.config_file.write_text(good)
    wait_for_validity(1)
    rig.node_config_file.write_text("nodes:\n- nodeName: npu-node-a\n")
    wait_for_validity(0)
    rig.configure_node()
    wait_for_validity(1)


def test_chips_are_counted_and_a_cordoned_one_is_told_from_a_faulty_one(rig):
    rig.annotate_node({"ascend-device-plugin/cordon": "2"})
    rig.driver.set(3, health=2)
    rig.driver.set(7, down=1)
    rig.start_with_metrics()
    until(lambda: rig.scrape("ascend_device_plugin_chip_cordoned") == [0, 0, 1, 0, 0, 0, 0])
    assert rig.scrape("ascend_device_plugin_chip_cordoned", id=2, device_uuid=rig.driver.uuid(2)) == [1]
    assert rig.scrape("ascend_device_plugin_chip_healthy") == [1, 1, 1, 0, 1, 1, 1]
    assert rig.scrape("ascend_device_plugin_chips") == [7]


@BOTH_MODES
def test_node_whose_driver_lists_no_chip_says_so_with_a_zero(rig, mode):
    rig.driver.set_driver(fail_init=-8005)
    rig.launch_plugin(f"--metrics_address={rig.metrics_address}", *mode).wait_for_log("driver is not ready")
    until(lambda: rig.scrape("ascend_device_plugin_chips") == [0])
    assert status_of(rig, "/readyz") == 503


@pytest.mark.parametrize("fault", [{"fail_die": -8255}, {"uuid": "A-B-C-D-E"}], ids=["no UUID", "one UUID for all"])
def test_standalone_chips_without_a_usable_uuid_stay_apart(make_rig, fault):
    rig = make_rig({**chip, **fault} for chip in PRESETS["910B"][:3])
    rig.start_with_metrics("--standalone")
    (env,) = rig.run_pod("job", Ask(["any"]))
    held = int(env["ASCEND_VISIBLE_DEVICES"])
    used = "hami_host_gpu_memory_used_bytes"
    assert until(lambda: rig.scrape(used)) == [3000 * MIB, 3001 * MIB, 3002 * MIB]
    assert rig.scrape(used, device_uuid="chip-1") == [3001 * MIB]
    assert rig.scrape("hami_vgpu_memory_limit_bytes", pod="job") == [65536 * MIB]
    assert rig.scrape("hami_vgpu_memory_limit_bytes", device_uuid=f"chip-{held}") == [65536 * MIB]
    output = run_check(rig, 0)
    rows = [find_row(output, f"chip-{n}") for n in range(3)]
    assert all(f" {3000 + n}/65536 " in row for n, row in enumerate(rows))
    assert [n for n, row in enumerate(rows) if "default/job" in row] == [held]


def test_standalone_allocation_names_its_pod_without_the_pod_resources_socket(make_rig):
    rig = make_rig(pod_resources=False)
    rig.start_with_metrics("--standalone")
    (env,) = rig.run_pod("job", Ask(["any"]))
    uuid = rig.driver.uuid(int(env["ASCEND_VISIBLE_DEVICES"]))
    labels = {"namespace": "default", "pod": "job", "container": "c0", "device_uuid": uuid}
    assert until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", **labels)) == [65536 * MIB]
    assert "default/job/c0" in find_row(run_check(rig, 0), uuid)


@BOTH_MODES
def test_huaweis_container_series_are_served_by_pod(rig, mode):
    rig.start_with_metrics("--npu_exporter_metrics", *mode)
    chips = read_chips(allocate(rig, chips=(2, 5)))
    if not mode:  # the figures of a chip are not those of one of its slices
        rig.run_pod("left", rig.ask(7, template=SMALL))
        rig.run_pod("right", rig.ask(7, template=SMALL))
    until(lambda: rig.scrape(CONTAINER_SERIES[0]))
    owner = {"namespace": "default", "pod_name": "job", "container_name": "c0", "node": "npu-node-a"}
    for chip in chips:
        labels = {"id": chip, "vdie_id": rig.driver.uuid(chip), "model_name": "910B3-Ascend-V1", **owner}
        assert [rig.scrape(name, **labels) for name in CONTAINER_SERIES] == [[7], [3000 + chip], [65536]]
    assert len(rig.scrape(CONTAINER_SERIES[0])) == 2


def test_huaweis_container_series_need_their_flag(rig):
    rig.start_with_metrics("--standalone")
    allocate(rig)
    until(lambda: rig.scrape("hami_vgpu_memory_limit_bytes", pod="job"))
    assert [rig.scrape(name) for name in CONTAINER_SERIES] == [[]] * 3
