"""Options, phases and a task's work, without Slurm. tests/slow/test_slurm.py has the real cluster."""

from types import SimpleNamespace

import pytest

import beam_tok
from beam_tok import ConfigError, RunError
from beam_tok.corpus.operations import Device, Map, Reduce, Shuffle, Spread, Start
from beam_tok.pipeline.passes import Pass, passes
from beam_tok.pipeline.plan.draft import draft_plan
from beam_tok.pipeline.prepare import claim_output
from beam_tok.pipeline.worker import Worker
from beam_tok.runners.options import parse_options
from beam_tok.runners.slurm import task
from beam_tok.runners.slurm.commands import Queued
from beam_tok.runners.slurm.following import explain_failure
from beam_tok.runners.slurm.options import Sbatch, seconds_in
from beam_tok.runners.slurm.phases import cut_into_phases, list_work, most_tasks_within
from beam_tok.runners.slurm.submission import Orders, Record, Submission, Submitted
from beam_tok.runners.stages import Stage
from tests.support import Output, cli, make_texts, write_jsonl


def own_pass(name, *middle):
    read = [Start("List", list), Spread("Spread", reads_text=True), Map("Read", list)]
    return Pass(name.title(), [*read, *middle, Reduce("End", list)], name)


def works_of(*passes):
    plan, exchange = SimpleNamespace(units=40, blocks=1000), SimpleNamespace(has_relays=False)
    return list_work(SimpleNamespace(plan=plan, exchange=lambda receivers: exchange), passes)


WORKS = works_of(
    own_pass("score", Spread("Inputs", reads_text=False, device=Device("cuda", "")), Map("Model", list)),
    own_pass("dedup-2", Shuffle("Link", "key", 5, list)),
)


def phases_for(*options, most_tasks=1000):
    return {
        phase.name: (phase.tasks, phase.at_once, " ".join(w for own in phase.options.values() for w in own.words))
        for phase in cut_into_phases(WORKS, Sbatch.parse(options), most_tasks)
    }


def test_each_stage_of_any_pass_is_an_array_and_only_a_model_gets_a_gpu():
    assert phases_for() == {
        "score.List": (1, 0, ""),
        "score.Read": (10, 0, ""),
        "score.Model": (64, 0, "--gres=gpu:1"),
        "score.End": (1, 0, ""),  # which also lists the next pass's units
        "dedup-2.Read": (10, 0, ""),
        "dedup-2.Link": (64, 0, ""),
        "dedup-2.End": (1, 0, ""),
    }


def test_options_for_a_phase_replace_those_for_its_pass_and_those_for_all():
    phases = phases_for(
        "dedup-2.link: --mem 9G -a%2",
        "-c8 --mem-per-cpu=2G --array=1-100%10",
        "score: --gpus=2 --array=0,1,4-8:2",
        "dedup: --cpus-per-task=2",
    )
    assert phases["score.Read"] == (40, 10, "-c8 --mem-per-cpu=2G")  # there are only 40 units
    assert phases["score.Model"] == (5, 10, "-c8 --mem-per-cpu=2G --gpus=2")
    assert phases["dedup-2.Read"] == (40, 10, "--cpus-per-task=2 --mem-per-cpu=2G")
    assert phases["dedup-2.Link"] == (100, 2, "--cpus-per-task=2 --mem 9G")


def test_arrays_shrink_to_a_limit_on_queued_jobs_and_single_tasks_share_a_job():
    sbatch = Sbatch.parse(["--array=0-499"])
    assert [most_tasks_within(jobs, WORKS, sbatch, 300) for jobs in (2, 43, 284, 9999)] == [1, 10, 100, 300]
    assert list(phases_for(most_tasks=1)) == ["score.List", "score.Model", "score.End"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--array=100", "give 0-99"),
        ("--array=9-1", "Give 0-99 for 100 tasks"),
        ("--array=0-9%0", "Give 0-99 for 100 tasks"),
        ("-N 4", "a task uses one node"),
        ("--wait", "--no-wait"),
        ("--test-only", "--dry-run"),
        ("partition=cpu", 'has "partition=cpu" where an option should be'),
        ("--comment='open", "No closing quotation"),
        ("score: -M other", "one cluster"),
    ],
)
def test_a_wrong_option_for_sbatch_is_explained(given, message):
    with pytest.raises(ConfigError, match=message):
        Sbatch.parse([given])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sbatch=--time=5"], "Add --runner=SlurmRunner"),
        (["--dry-run"], "use `beam-tok plan`"),
        (["--runner=slurm", "--partition=cpu"], "as in --sbatch="),
        (["--runner=slurm", "--num_workers=9"], "no effect on Slurm"),
        (["--runner=slurm", "--dry_run=true"], "Write --dry-run"),
    ],
)
def test_options_that_do_not_suit_the_runner_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        parse_options(arguments)


def test_time_limits_are_read_as_slurm_writes_them():
    times = {"90": 5400, "1:30": 90, "1:30:00": 5400, "2-1": 176_400, "1-0:30": 88_200, "infinite": float("inf")}
    assert {time: seconds_in(time) for time in times} == times


def test_names_and_exports_are_checked():
    known = [name for work in WORKS for name in work.names]
    Sbatch.parse(["DEDUP: -t1", "tokenizer.train.Train: -t1"]).check_names(known, ["tokenizer.train"])
    with pytest.raises(ConfigError, match=r'Did you mean "score".*passes are score, dedup, dedup-2,'):
        Sbatch.parse(["scores: -t1"]).check_names(known)
    Sbatch.parse(["--export=KEY,A=b", "score: --export=ALL"]).check_exported(["KEY"])
    with pytest.raises(ConfigError, match="--export withholds"):
        Sbatch.parse(["score: --export=NONE"]).check_exported(["KEY"])


def test_without_slurm_nothing_is_written(gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    given = "--input", write_jsonl(tmp_path / "a.jsonl", ["text"]), "--tokenizer", gpt2, "--output", tmp_path / "out"
    result = cli("run", *given, "--runner=slurm")
    assert result.status == 2 and "on a login node" in result.err and not (tmp_path / "out").exists()
    assert "--no-wait is for" in cli("run", *given, "--no-wait").err


def test_a_damaged_share_is_an_error(tmp_path):
    submission, stage = Submission(str(tmp_path)), Stage(0, 0, 1)
    submission.write_results(stage, 0, [["a"], [], ["b", "c"]])
    assert [list(submission.read_results(stage, 1, task)) for task in range(3)] == [["a"], [], ["b", "c"]]
    file = tmp_path / "work/results/0-0/0"
    for damaged in (file.read_bytes().replace(b"\x01c", b"\x01d"), file.read_bytes()[:-1], b""):
        file.write_bytes(damaged)
        with pytest.raises(RunError, match="damaged or removed"):
            list(submission.read_results(stage, 1, 2))


def test_a_task_that_is_stopped_repeats_no_finished_element(gpt2, run, tmp_path, monkeypatch, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(60))
    config = beam_tok.load_config({"block_size": "5kB"}, input=path, tokenizer=gpt2, output=tmp_path / "tasks")
    job = claim_output(draft_plan(config), overwrite=False, append=False)
    phases = cut_into_phases(list_work(Worker(job), passes(Worker(job))), Sbatch.parse(["--array=0-1"]), 9)
    submission, orders = Submission.new(job.output), Orders(job, [(p.works, p.tasks) for p in phases], 1, "", [])
    submission.create("", orders)
    add, seen = task._Results.add, []

    def stopping_once(results, number, made):
        seen.append(number)
        if seen == [0, 0, 1]:
            raise RunError("The disk is full.")
        add(results, number, made)

    monkeypatch.setattr("beam_tok.runners.local_graph._TASKS_FOR_A_WORKER", 1)
    monkeypatch.setattr(task, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(task, "_SIGNAL_SECONDS", 0)
    monkeypatch.setattr(task._Results, "add", stopping_once)
    attempts = [(0, 0), (1, 0), (1, 0), (1, 1), (2, 0)]
    assert [task.Task(submission, orders, *each).attempt(None) for each in attempts] == [0, 1, 0, 0, 0]
    assert caplog.messages.count("The disk is full.") == 1
    assert seen[:4] == [0, 0, 1, 1] and submission.is_finished
    assert Output(tmp_path / "tasks").digests() == run(path, block_size="5kB").digests()


def test_a_killed_task_of_a_tool_is_not_said_to_resume(tmp_path):
    job = Submitted(name="Verify.Check", tasks=1, id="7", log=str(tmp_path / "log"))
    record = Record(launch="", undecided=(), options="", cluster="", phases=1, jobs=[job])
    error = str(explain_failure(Submission(str(tmp_path)), record, [Queued("7", "0", "OUT_OF_MEMORY", "None")]))
    assert "job 7 (Verify.Check) ran out of memory" in error and "`verify` and `export` start over" in error


def test_a_dependency_on_any_of_several_jobs_is_only_for_all_passes():
    assert phases_for("--dependency=afterok:1?afterok:2")
    with pytest.raises(ConfigError, match="Give that option for all passes"):
        phases_for("dedup-2: --dependency=afterok:1?afterok:2")
