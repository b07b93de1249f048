"""The limits and defaults of the process that a job runs in."""

from types import SimpleNamespace

import psutil
import pytest
import torch
from training_graphs import communities, tables

from sparsegnn.data import read
from sparsegnn.train import NodeClassifier, TrainError, devices, fit, plots, predict

GB, UNLIMITED = 10**9, 2**63 - 4096
V1 = "cgroup cgroup rw,memory"
V2 = "cgroup2 cgroup2 rw,nsdelegate"


def v1(limit, used=0, inherited=UNLIMITED):
    stat = f"total_cache {5 * GB}\nhierarchical_memory_limit {inherited}\ntotal_rss {used}\n"
    return {"memory.limit_in_bytes": f"{limit}\n", "memory.stat": stat}


def v2(limit, used=0):
    return {"memory.max": f"{limit}\n", "memory.stat": f"anon {used}\nfile {5 * GB}\n"}


CGROUPS = {
    "v1 under Slurm": (
        "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/",
        ("/", V1),
        {"": v1(UNLIMITED), "slurm/job_7": v1(8 * GB, GB), "slurm/job_7/step_0": v1(UNLIMITED)},
        7 * GB,
    ),
    "v1 in a container": ("4:memory:/docker/ab", ("/docker/ab", V1), {"": v1(3 * GB, GB)}, 2 * GB),
    "v1 above a container": ("4:memory:/pod/ab", ("/pod/ab", V1), {"": v1(UNLIMITED, 0, 4 * GB)}, 4 * GB),
    "v2 in a container": ("0::/", ("/", V2), {"": v2(6 * GB, GB)}, 5 * GB),
    "v2 nested": (
        "0::/slurm/job/task",
        ("/", V2),
        {"slurm": v2(50 * GB, 44 * GB), "slurm/job": v2(9 * GB, GB), "slurm/job/task": v2("max", GB)},
        6 * GB,
    ),
    "another's limit": ("0::/mine", ("/", V2), {"mine": v2("max"), "theirs": v2(GB)}, 64 * GB),
    "above the machine's memory": ("0::/", ("/", V2), {"": v2(900 * GB)}, 64 * GB),
    "unreadable": ("0::/", ("/", V2), {"": v2("")}, 64 * GB),
}


@pytest.mark.parametrize(("membership", "mount", "groups", "free"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits_are_seen(tmp_path, monkeypatch, membership, mount, groups, free):
    monkeypatch.setattr(devices, "PROC_SELF", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    assert devices.free_bytes(torch.device("cpu")) == 64 * GB  # as on a system without /proc
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        "21 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
        f"40 21 0:36 {mount[0]} {tmp_path}/mounted rw shared:9 - {mount[1]}\n"
    )
    for group, files in groups.items():
        (tmp_path / "mounted" / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / "mounted" / group / name).write_text(text)
    assert devices.free_bytes(torch.device("cpu")) == free


def test_a_failed_allocation_is_named_and_other_errors_are_not(tmp_path, monkeypatch):
    def exhaust(*_):
        return torch.empty(2**60)

    monkeypatch.setattr(plots, "save", lambda *_: None)
    with pytest.raises(TrainError, match="cpu ran out of memory; train in mini-batches"):
        fit(communities(), hidden=8, progress=exhaust)
    with pytest.raises(TrainError, match="cpu ran out of memory; lower"):
        fit(communities(), hidden=10**17, batch_size=10)
    with pytest.raises(RuntimeError, match="negative dimension"):
        fit(communities(), progress=lambda *_: torch.empty(-1))
    fit(communities(), epochs=1, out=tmp_path)
    monkeypatch.setattr(plots, "tsne", exhaust)
    with pytest.raises(TrainError, match="cpu ran out of memory"):
        fit(communities(), epochs=1, out=tmp_path, overwrite=True)
    monkeypatch.setattr(NodeClassifier, "raw_features", exhaust)
    with pytest.raises(TrainError, match="cpu ran out of memory"):
        predict(tmp_path, communities())


@pytest.mark.parametrize("batch_size", [None, 30])
@pytest.mark.parametrize(("features", "options"), [(8, {}), (0, {}), (8, {"learn_edges": True})])
def test_float64_as_the_default_dtype(tmp_path, monkeypatch, float64, features, options, batch_size):
    monkeypatch.setattr(plots, "save", lambda *_: None)
    dataset = read(*tables(tmp_path, communities(60, features=features)))
    result = fit(dataset, "gcn", epochs=30, batch_size=batch_size, out=tmp_path, **options)
    assert torch.get_default_dtype() is torch.float64
    assert result.test > 0.8 and result.logits.dtype is torch.float32
    torch.testing.assert_close(result.model(dataset.data.x, dataset.data.edge_index), result.logits)
    confidence = list(predict(tmp_path).confidence)
    torch.set_default_dtype(torch.float32)
    assert list(predict(tmp_path).confidence) == confidence


@pytest.mark.parametrize("batch_size", [None, 30])
@pytest.mark.parametrize("model", ["auto", "gatv2", "transformer", "sgc", "agnn", "gcnii"])
def test_every_model_takes_float64_data(float64, model, batch_size):
    data = communities(60, classes=2, weighted=True)
    result = fit(data, model, epochs=2, layers=2, batch_size=batch_size)
    assert data.x.dtype is data.edge_weight.dtype is torch.float64
    torch.testing.assert_close(result.model(data.x, data.edge_index, data.edge_weight), result.logits)
