"""Tools that estimate or preview a run, and that verify, inspect, export or report on an output."""
