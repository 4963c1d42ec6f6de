"""The passes that come before the main one. Each stores its result, and emits one element when it is done."""

import functools

import apache_beam as beam

from beam_tok.job.job import Job
from beam_tok.steps import regrouping, survey, tallies, training
from beam_tok.transforms.wiring import ByMemory, ListUnits, MemoryHints, MergeAll, keyed_step, step


class _Pass(beam.PTransform):
    def __init__(self, job: Job, hints: MemoryHints | None = None) -> None:
        self._job, self._hints = job, hints or {}


class TrainTokenizer(_Pass):
    def expand(self, start: beam.PCollection) -> beam.PCollection:
        job = self._job
        quotas = training.quotas_for(job.read_plan())
        return (
            start
            | ListUnits(job)
            | ByMemory(self._hints, lambda: step(job, training.sample_unit, quotas))
            | MergeAll(functools.partial(training.merge_pools, quotas=quotas))
            | step(job, training.train)
        )


class Decide(_Pass):
    """Survey the corpus, and decide on copies, the validation split, the mix and the buckets."""

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        job, config = self._job, self._job.read_plan().config
        done = start | ListUnits(job) | ByMemory(self._hints, lambda: step(job, survey.survey_unit))
        if config.dedup == "exact":
            done = (
                done
                | keyed_step(job, survey.report_hashes)
                | "ByHash" >> beam.GroupByKey()
                | keyed_step(job, survey.find_copies)
                | "ByBlock" >> beam.GroupByKey()
                | step(job, survey.store_copies)
            )
        decision = done | "Wait" >> MergeAll()
        for tally in tallies.tallies_for(config):
            decision = decision | tally.name >> (
                ListUnits(job)
                | step(job, tallies.measure_unit, tally)
                | MergeAll(tally.merge)
                | step(job, tallies.conclude, tally)
            )
        return decision | step(job, tallies.store_decision)


class CheckBuckets(_Pass):
    """Whether every regrouped shard is already written, so that no token has to be made again."""

    def expand(self, start: beam.PCollection) -> beam.PCollection:
        buckets = start | step(self._job, regrouping.list_buckets) | beam.Reshuffle()
        return buckets | step(self._job, regrouping.check_bucket) | MergeAll(regrouping.of_all_buckets)


class PlanTasks(_Pass):
    """Run the passes that the job needs, and then list the units for the main one."""

    def expand(self, pipeline: beam.pvalue.PBegin) -> beam.PCollection:
        job = self._job
        ready = pipeline | "Start" >> beam.Create([None])
        if job.trains:
            ready = ready | TrainTokenizer(job, self._hints)
        if job.decides:
            ready = ready | Decide(job, self._hints)
        if job.resumes and job.read_plan().config.regroups:
            ready = ready | CheckBuckets(job)
        return ready | ListUnits(job)
