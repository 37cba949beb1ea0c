"""Flags, exit codes, and failures at start."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

import ascend_device_plugin as plugin
from testbed.standins.driver import PROJECT
from testbed.standins.process import SCRIPT


def test_go_plugins_flags_are_accepted_and_the_driver_is_found_without_a_library_path(rig):
    flags = "-hw_loglevel -1 --v=4 -report_time_offset 1 --check_idle_vnpu_interval=60 -node_name npu-node-a "
    flags += "--vmodule a=1 -log_dir= -log_file x -log_file_max_size 1 -log_backtrace_at :0 -stderrthreshold INFO "
    flags += "-alsologtostderrthreshold 2 -logtostderr -alsologtostderr=false -add_dir_header -one_output "
    flags += "-skip_headers=1 -skip_log_headers -legacy_stderr_threshold_behavior=F"
    del rig.environment["LD_LIBRARY_PATH"], rig.environment["NODE_NAME"], rig.environment["PYTHONPATH"]
    rig.command = SCRIPT
    assert "WARNING" not in rig.start_plugin(*flags.split()).log()
    assert len(rig.kubelet.healthy()) == 32


@pytest.mark.parametrize(
    ("arguments", "code", "output"),
    [
        ("--version", 0, f"version: {plugin.__version__}\n"),
        ("-h", 0, "--config_file"),
        ("", 2, "--config_file is required"),
        ("--config", 2, "unknown flag --config; see --help"),
        ("--config_file", 2, "--config_file needs a value"),
        ("--standalone --node_name --check", 2, "--node_name needs a value"),
        ("--v=high", 2, "--v needs a whole number"),
        ("--check=maybe", 2, "--check needs true or false"),
        ("--ignore_fault_codes 8107860G", 2, "--ignore_fault_codes needs fault codes in hex"),
        ("--idle_vnpu_cleanup_grace_period=600", 2, "needs a duration such as 90s"),
        ("--standalone --config_file x", 2, "--standalone takes no --config_file"),
        ("--config_file x --metrics_address :99999", 2, "must be [host]:port, or off"),
    ],
)
def test_exit_code_and_message(capsys, arguments, code, output):
    assert plugin.main(arguments.split()) == code
    assert output in "".join(capsys.readouterr())


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5400), ("1.5m", 90), ("0", 0), ("-1m", -60)])
def test_durations_are_read_as_in_go(text, seconds):
    assert plugin.parse_duration(text) == seconds


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], cwd=PROJECT, env={}, capture_output=True, text=True)


def test_old_python_is_named_in_one_line():
    ast.parse((PROJECT / "ascend_device_plugin.py").read_text(), feature_version=(3, 7))  # or it would not get that far
    result = run_python("import sys; sys.version_info = (3, 8, 18); import ascend_device_plugin")
    assert result.returncode == 1
    assert re.fullmatch("ascend-device-plugin needs Python 3.9 or later.*\n", result.stderr)


def test_grpcs_variables_are_set_before_it_is_imported():
    watch = "lambda event, args: event == 'import' and args[0] == 'grpc' and print(*sorted(os.environ))"
    result = run_python(f"import os, sys; sys.addaudithook({watch}); import ascend_device_plugin")
    assert {"GRPC_ENABLE_FORK_SUPPORT", "GRPC_VERBOSITY"} <= set(result.stdout.split())


def test_reader_that_has_left_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*SCRIPT, "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


@pytest.mark.parametrize(
    "typed",
    [
        "check",
        "trial",
        "version",
        "--v=4 check",
        "--pass_device_specs true --check",
        "--pass_device_specs false --v=4",
        "--pass_device_specs 0 --check",
        "--standalone \u2013check",
        "node-a --check",
    ],
)
def test_stray_word_that_hides_a_flag_is_refused(capsys, typed):
    assert plugin.main(typed.split()) == 2
    assert "flags end at the word" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--pass_device_specs true --check", "check"])
def test_mistyped_check_does_not_take_over_the_node(rig, words):
    assert rig.launch_plugin(*words.split()).popen.wait(20) == 2
    assert (rig.kubelet.registrations, rig.api.requests, rig.driver.log()) == ([], [], [])


def test_other_words_after_the_flags_are_ignored_as_in_go_but_named(rig):
    rig.start_plugin("--pass_device_specs", "true", "extra").wait_for_log("WARNING ignoring 'true extra'")
    assert len(rig.kubelet.healthy()) == 32


def remove_driver(rig):
    shutil.rmtree(rig.host)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (remove_driver, "cannot load libdcmi.so.* looked in .*/usr/local/Ascend/driver/lib64/driver.* make demo"),
        (lambda rig: [rig.driver.set(n, name="910B9") for n in range(8)], "config.yaml: .*'910B9'.*configured: 910A"),
        (lambda rig: rig.config_file.unlink(), "config.yaml: No such file or directory; check the path"),
        (lambda rig: rig.config_file.write_bytes(bytes(range(256))), "config.yaml: .*not valid YAML"),
        (lambda rig: rig.kubeconfig.unlink(), "no credentials in .*; set KUBECONFIG"),
    ],
    ids=["no-driver", "unknown-chip", "no-config", "binary-config", "no-credentials"],
)
def test_failure_at_start_is_one_line(rig, spoil, complaint):
    spoil(rig)
    process = rig.launch_plugin()
    assert process.wait() == 1
    assert re.fullmatch(f".*ERROR .*{complaint}.*\n", process.log())


def test_text_from_outside_cannot_forge_a_log_line(capsys):
    assert plugin.main(["--x\nINFO forged\x1b[2J"]) == 2
    assert capsys.readouterr().err.endswith("unknown flag --x\\nINFO forged\\x1b[2J; see --help\n")
