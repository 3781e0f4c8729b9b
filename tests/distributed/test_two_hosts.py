"""Ranks under `torchrun` on two hosts, which are network namespaces with one cable between them and no other route."""

import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from helpers import IMPORT_PATH, SUPPORT, run_python
from test_sharding import ON_TWO

ADDRESSES = "192.0.2.1", "192.0.2.2"  # which are reserved for examples
CABLE = "cable"

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not shutil.which("ip") or os.geteuid() != 0, reason="namespaces need root and iproute2"),
]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@pytest.fixture
def hosts():
    names = [f"pure-embed-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    if subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("this system allows no network namespace")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", CABLE, "type", "veth", "peer", "name", CABLE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", CABLE, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_both(hosts, *program):
    paths = IMPORT_PATH
    environment = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": CABLE}

    def start(number):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}", "--nproc-per-node=1"]
        torchrun += [f"--master-addr={ADDRESSES[0]}", f"--local-addr={ADDRESSES[number]}"]
        command = ["ip", "netns", "exec", hosts[number], sys.executable, *torchrun, *map(str, program)]
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=900, check=False)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(start, range(2)))


def assert_scenarios_pass(hosts, folder, scenarios):
    for run in on_both(hosts, SUPPORT / "on_ranks.py", folder, *scenarios):
        assert dict(map(json.loads, run.stdout.splitlines())) == dict.fromkeys(scenarios, "passed"), run.stderr


def test_ranks_equal_one_process(hosts, tmp_path):
    assert_scenarios_pass(hosts, tmp_path, ON_TWO)


def test_when_a_host_is_cut_off_both_raise_and_the_run_resumes(hosts, tmp_path):
    assert_scenarios_pass(hosts, tmp_path, ["losing_the_cable"])
    assert_scenarios_pass(hosts, tmp_path, ["resuming_with_the_cable"])


def test_the_example_runs_and_resumes_in_one_process(hosts, tmp_path):
    rows = [f"{int(i % 3 == 0)},a{i % 3},b{i % 7}" for i in range(2001)]
    (tmp_path / "log").write_text("\n".join(["click,a,b", *rows]))
    example = ("-m", "pure_embed.examples.clicks", tmp_path / "log")
    first, _ = on_both(hosts, *example, "--save", tmp_path / "saved")
    assert len(re.findall(r"^test log loss 0\.[0-2]\d{3}$", first.stdout, re.MULTILINE)) == 1, first.stderr
    assert run_python(*example, "--resume", tmp_path / "saved").stdout.splitlines()[-1] == first.stdout.splitlines()[-1]
