"""The HTTP endpoint. tests/e2e puts a real Prometheus in front of it."""

import os
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from testbed.apiserver import Fault
from testbed.driver import PRESETS
from testbed.process import until
from testbed.rig import fetch

MIB = 1 << 20


def status_of(rig, path):
    return fetch(f"http://{rig.metrics_address}{path}")[0]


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
    (rig.folder / "elsewhere").write_bytes(shmem)
    rig.enable_soft_slicing()
    rig.start_with_metrics()
    rig.run_pod("job", rig.ask(4, 1, quota_mib=1000), *[rig.ask(0, quota_mib=10)] * 4)
    files = [folder / "vnpu_local_shmem" for folder in sorted(rig.host.glob("usr/local/hami-vnpu-core/containers/*"))]
    files[0].write_bytes(shmem + b"fields of a later build")
    os.mkfifo(files[1])
    files[2].symlink_to(rig.folder / "elsewhere")
    files[3].write_bytes(shmem[:2000])
    files[4].mkdir()
    assert rig.scrape("hami_vgpu_memory_used_bytes") == [123, 246]
    assert rig.scrape("hami_vgpu_memory_used_bytes", device_uuid=rig.driver.uuid(1)) == [123]
    assert rig.scrape("hami_vgpu_memory_limit_bytes") == [1000 * MIB] * 2 + [10 * MIB] * 4


def test_floods_and_slow_clients_cost_no_threads_and_no_requests(rig):
    daemon = rig.start_with_metrics()
    threads = daemon.footprint()["threads"]
    with ExitStack() as clients, ThreadPoolExecutor(4) as pool:
        for _ in range(60):
            clients.enter_context(socket.create_connection(rig.metrics_endpoint)).sendall(b"GET /metr")
        assert status_of(rig, "/healthz") == 200
        flood = pool.map(lambda _: status_of(rig, "/metrics"), range(200))
        assert rig.run_pod("job", rig.ask(0)) == [{"ASCEND_VISIBLE_DEVICES": "0"}]
        assert list(flood).count(200) > 100
        assert daemon.footprint()["threads"] <= threads + 16
    assert sum("GET /api/v1/pods" in request and "Pending" not in request for request in rig.api.requests) <= 4
    assert status_of(rig, "/other") == 404


def test_idle_clients_do_not_cut_off_a_scrape_that_waits_for_the_api(rig):
    rig.start_with_metrics()
    rig.api.faults.append(Fault("GET /api/v1/pods", delay=1))
    with ExitStack() as clients, ThreadPoolExecutor() as pool:
        scrape = pool.submit(rig.scrape, "ascend_device_plugin_allocations_total", outcome="no_slot")
        until(lambda: rig.api.faults[0].times == 0)
        for _ in range(20):
            clients.enter_context(socket.create_connection(rig.metrics_endpoint))
        assert scrape.result() == [0]


def test_probes_tell_alive_from_ready_and_a_port_in_use_stops_nothing(rig):
    with socket.create_server(rig.metrics_endpoint):
        rig.start_with_metrics().wait_for_log("working on without metrics")
    until(lambda: status_of(rig, "/readyz") == 200)
    rig.kubelet.stop()
    rig.api.stop()
    rig.driver.set(0, hang="all")
    until(lambda: status_of(rig, "/readyz") == 503)
    assert status_of(rig, "/healthz") == status_of(rig, "/metrics") == 200
