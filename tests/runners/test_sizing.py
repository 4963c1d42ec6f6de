from types import SimpleNamespace

import psutil
import pytest

import beam_tok
from beam_tok import cores
from beam_tok.pipeline import sizing
from beam_tok.pipeline.plan.draft import draft_plan
from tests.support import cli, make_texts, write_jsonl

GB = 10**9


@pytest.fixture
def plan_of(gpt2, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(9, words=(2000, 3000)))
    plan = draft_plan(beam_tok.load_config(input=path, tokenizer=gpt2)).plan
    return lambda **changes: plan.model_copy(
        update={"sources": {"data": plan.sources["data"].model_copy(update=changes)}}
    )


@pytest.mark.parametrize(
    ("units", "free", "asked", "expected"),
    [
        (100, 64 * GB, None, (16, "cores", False)),
        (100, 5 * GB, None, (5, "memory", False)),
        (100, 0, None, (1, "memory", False)),
        (4, 5 * GB, None, (4, "units", False)),
        (100, 64 * GB, 3, (3, "--workers", False)),
        (2, 64 * GB, 3, (2, "units", False)),
        (100, 5 * GB, 8, (8, "--workers", True)),
    ],
)
def test_the_lowest_limit_decides_the_workers(plan_of, monkeypatch, units, free, asked, expected):
    monkeypatch.setattr(sizing, "usable_cores", lambda: 16)
    monkeypatch.setattr(sizing, "usable_memory", lambda: free)
    workers = sizing.choose_workers(plan_of(units=units, block_size=25_000_000), asked)  # 1 GB for each
    assert (workers.number, workers.limit, bool(workers.warnings)) == expected


def test_halved_blocks_give_a_shuffle_no_more_receivers_than_full_ones(plan_of):
    plan = plan_of(units=64, size=4 * 10**8, block_size=8 * 10**6)
    chosen = plan.model_copy(update={"settings": plan.settings | {"block_size": "8MB"}})
    assert (plan.blocks, plan.full_blocks, chosen.full_blocks) == (64, 16, 64)


def test_threads_serve_a_small_job_and_processes_a_large_one(plan_of):
    def choice(size, cores, forks):
        return sizing.prefers_processes(plan_of(size=size), cores, forks=forks)

    assert not any(choice(2 * 10**6, cores, forks) for cores in (1, 2, 64) for forks in (False, True))
    assert [choice(10**11, cores, True) for cores in (1, 2, 64)] == [False, True, True]
    assert [choice(4 * 10**8, 2, forks) for forks in (False, True)] == [False, True]


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/cpu.max": "max 100"}, (64 * GB, 16)),
        (
            "0::/a/b",
            {"a/b/memory.max": "max", "a/memory.max": 4 * GB, "a/memory.stat": f"anon {GB}\nanon_thp 5\nfile {GB}"},
            (3 * GB, 16),
        ),
        ("0::/", {"memory.max": 2 * GB, "cpu.max": "250 100"}, (2 * GB, 3)),
        (
            "4:memory:/docker/x\n1:cpu,cpuacct:/docker/x",  # a container that sees its own group at the root
            {
                "memory/memory.limit_in_bytes": 8 * GB,
                "memory/memory.stat": f"rss 1\ntotal_rss {GB}",
                "cpu/cpu.cfs_quota_us": 400,
                "cpu/cpu.cfs_period_us": 100,
            },
            (7 * GB, 4),
        ),
        (
            "4:memory:/\n1:cpu:/",
            {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100},
            (64 * GB, 16),
        ),
    ],
)
def test_cgroups_limit_the_memory_and_the_cores(tmp_path, monkeypatch, own, files, expected):
    for name, content in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    assert (cores.usable_memory(), cores.usable_cores()) == expected


@pytest.mark.parametrize(
    ("variables", "mebibytes", "count"),
    [
        ({"CPUS_ON_NODE": 4, "MEM_PER_CPU": 1000}, 4000, 4),
        ({"CPUS_ON_NODE": 64, "MEM_PER_NODE": 3000}, 3000, 16),
        ({"CPUS_ON_NODE": 4, "MEM_PER_NODE": 0}, 65536, 4),
        ({"MEM_PER_NODE": 3000}, 65536, 16),  # a shell of salloc's, on the login node
    ],
)
def test_a_slurm_job_uses_only_its_share_of_a_node(tmp_path, monkeypatch, variables, mebibytes, count):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr(cores, "_OWN_GROUPS", tmp_path / "none")
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda pid: range(16), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=65536 << 20))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda process: SimpleNamespace(rss=0))
    assert (cores.usable_memory(), cores.usable_cores()) == (mebibytes << 20, count)


def test_plan_says_how_many_workers_and_why(gpt2, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(200))
    plan = "plan", "--input", path, "--tokenizer", gpt2
    assert "Workers: 1, because the input makes only about 1 block" in cli(*plan, "--workers=3").out
    assert "Workers: 3, because --workers is 3." in cli(*plan, "--workers=3", "--set=block_size=4kB").out
    assert "Workers:" not in cli(*plan, "--runner=FlinkRunner").out
