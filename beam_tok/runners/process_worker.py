"""`beam-tok-worker`: the Python worker that a Spark executor starts, in Beam's PROCESS environment."""

import argparse

from beam_tok.runners import beam_internals, startup


def main() -> None:
    startup.import_beam_quickly()  # first, so that --help shows whether the installation works
    parser = argparse.ArgumentParser(description="A Python worker for Beam. Spark's executors start it themselves.")
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    given, _ = parser.parse_known_args()
    try:
        beam_internals.serve_runner(given.id, given.provision_endpoint)
    finally:  # a bundle may still be running, for an executor that is gone
        startup.exit_at_once(0)
