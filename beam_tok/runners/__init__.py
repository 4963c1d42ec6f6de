"""Launching a job: on this machine, on Flink or on Dataflow."""
