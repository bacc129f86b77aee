"""The settings that libtpu would be started with. No chip has confirmed them."""

import os

import pytest

from torch_tpu.device import _startup
from torch_tpu.distributed import _slice


def test_one_host_of_four_chips():
    assert _slice.settings("v6e", ["127.0.0.1"], 0, 2, 4, {}) == {
        "TPU_VISIBLE_CHIPS": "2",
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "2,2,1",
        "TPU_PROCESS_ADDRESSES": "127.0.0.1:8476,127.0.0.1:8477,127.0.0.1:8478,127.0.0.1:8479",
        "TPU_PROCESS_PORT": "8478",
        "CLOUD_TPU_TASK_ID": "2",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


@pytest.mark.parametrize(
    ("chip", "hosts", "local_size", "bounds"),
    [
        ("v5e", 1, 8, "2,4,1"),
        ("v6e", 4, 4, "4,4,1"),
        ("v5p", 2, 4, "2,2,2"),
        ("v5p", 16, 4, "4,4,4"),
        ("v6e", 1, 1, "1,1,1"),
    ],
)
def test_processes_have_the_shape_of_the_slice(chip, hosts, local_size, bounds):
    found = _slice.settings(chip, [f"host{i}" for i in range(hosts)], hosts - 1, local_size - 1, local_size, {})
    assert found["TPU_PROCESS_BOUNDS"] == bounds
    addresses = found["TPU_PROCESS_ADDRESSES"].split(",")
    assert len(set(addresses)) == hosts * local_size
    assert addresses[int(found["CLOUD_TPU_TASK_ID"])] == f"host{hosts - 1}:{found['TPU_PROCESS_PORT']}"


def test_shape_that_the_machine_reports_is_preferred():
    machine = {"TPU_HOST_BOUNDS": "1,4,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"}
    assert _slice.settings("v6e", list("abcd"), 0, 0, 4, machine)["TPU_PROCESS_BOUNDS"] == "2,8,1"


def test_nothing_that_the_user_set_is_overridden():
    given = {"TPU_PROCESS_BOUNDS": "3,1,1", "TPU_VISIBLE_CHIPS": "5", "TPU_PROCESS_ADDRESSES": "a:1,a:2,a:3"}
    found = _slice.settings("v6e", ["a"], 0, 1, 3, given)
    assert not found.keys() & given.keys() and found["TPU_PROCESS_PORT"] == "2"


def test_impossible_settings_are_refused():
    with pytest.raises(RuntimeError, match="No slice of 3 v6e chips.*TPU_PROCESS_BOUNDS"):
        _slice.settings("v6e", ["a"], 0, 0, 3, {})
    with pytest.raises(RuntimeError, match="Each rank takes one chip"):
        _slice.settings("v6e", ["a"], 0, 0, 4, {"TPU_VISIBLE_CHIPS": "0,1,2,3"})


def test_hosts_are_in_the_order_of_the_machine_rather_than_the_launcher(monkeypatch):
    launcher = {"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4", "RANK": "1", "WORLD_SIZE": "8"}
    monkeypatch.setattr(os, "environ", launcher | {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"})
    monkeypatch.setattr(_startup, "chips", lambda: ["v5p"] * 4)
    _slice.configure_from_launcher()
    assert (os.environ["CLOUD_TPU_TASK_ID"], os.environ["TPU_VISIBLE_CHIPS"]) == ("5", "1")
    assert os.environ["TPU_PROCESS_ADDRESSES"].split(",")[5] == "b:8477"
