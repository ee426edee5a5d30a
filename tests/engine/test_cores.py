"""The count of physical cores, on made-up machines."""

import ctypes
import struct
import sys
from types import SimpleNamespace

import pytest

import fusemlp as fm
from fusemlp._engine import cores, loader

APART = ["0,4", "1,5", "2,6", "3,7"] * 2
HYBRID = ["0-1", "0-1", "2-3", "2-3", "4", "5"]


@pytest.mark.parametrize(
    ("siblings", "allowed", "count"),
    [
        (APART, range(8), 4),
        (APART, [0, 1, 2], 3),
        (APART, [1, 5], 1),
        (APART, [4, 5, 1], 2),
        (HYBRID, range(6), 4),
        (["0-3"] * 4 + ["4-7"] * 4, range(8), 2),
        ([], range(6), 6),
        (["", ""], range(2), 2),
    ],
)
def test_linux_counts_each_allowed_core_once(siblings, allowed, count, tmp_path, monkeypatch):
    for number, text in enumerate(siblings):
        (folder := tmp_path / f"cpu{number}" / "topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(text + "\n")
    monkeypatch.setattr(sys, "platform", "linux")
    assert cores.count_physical(allowed, str(tmp_path)) == count


@pytest.mark.parametrize(("answer", "count"), [(6, 6), (0, 12)])
def test_macos_is_asked_for_its_physical_cores(answer, count, monkeypatch):
    def sysctl(name, value, *_):
        value._obj.value = {b"hw.physicalcpu": answer}[name]

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctl))
    assert cores.count_physical(range(12)) == count


@pytest.mark.parametrize(("own", "count"), [(0b111111, 4), (0b000011, 1), (0b010110, 3)])
def test_windows_counts_the_cores_that_meet_the_affinity_mask(own, count, monkeypatch):
    def describe(relation, records, size):
        masks = (0b11, 0b1100, 0b10000, 0b100000)
        records.raw = b"".join(struct.pack("II22xHQ8x", relation, 48, 1, x) for x in masks)
        size._obj.value = 48 * len(masks)

    def affinity(_, process, system):
        process._obj.value, system._obj.value = own, 0b111111

    kernel = SimpleNamespace(
        GetLogicalProcessorInformationEx=describe, GetProcessAffinityMask=affinity
    )
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "CDLL", lambda _: kernel)
    assert cores.count_physical(range(6)) == count


@pytest.mark.parametrize(("quota", "limit", "count"), [(16, 16, 8), (3, 16, 3), (16, 2, 2)])
def test_the_default_is_the_physical_cores_within_the_limits(quota, limit, count, monkeypatch):
    monkeypatch.setattr(cores, "physical_cores", lambda: 8)
    monkeypatch.setattr(cores, "quota", lambda: cores.Quota(quota))
    monkeypatch.setattr(loader.native, "available_threads", lambda: limit)
    assert fm.MLP(1, [], fm.Gaussian()).threads == count
    assert fm.MLP(1, [], fm.Gaussian(), threads=16).threads == 16
