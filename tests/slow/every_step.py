"""A small job in which every kind of corpus step has work to do, for the tests on real clusters."""

from tests.support import make_texts, write_jsonl


def job_with_every_step(web, books):
    """Write the second source to the file `books`, and return the settings of a job that also reads `web`."""
    texts = make_texts(150, seed=9, words=(100, 120))
    documents = [
        *(f"Menu\n{text}" for text in texts),
        *make_texts(60, seed=0, words=(60, 80))[:10],  # exact copies, if `web` has these texts too
        *(f"{other}\n{text}" for text, other in zip(texts[:10], make_texts(10, seed=8, words=(90, 99)), strict=True)),
        *(text.replace(" ", " so ", 12) for text in texts[10:13]),
        *(" ".join(["Twin", *text.split()[:12], str(n)]) for text in texts[20:30] for n in range(2)),
    ]
    write_jsonl(books, [{"text": text, "stars": n % 7} for n, text in enumerate(documents)])
    steps = [
        {"repeated_lines": {"max_documents": 6}},
        {"dedup": {"method": "near"}},
        "repeated_passages",
        {"percentile": {"column": "stars", "keep_top": "90%"}},
        {"repeat": {"column": "stars", "times": {"1": 1, "6": 2}}},
    ]
    return {
        "sources": [
            {"name": "web", "path": str(web), "weight": 1, "max_epochs": 3},
            {"name": "books", "path": str(books), "weight": 2, "max_epochs": 3, "curate": steps},
        ],
        "tokenizer": {"train": {"vocab_size": 400, "model_type": "bpe"}},
        "dedup": "exact",
        "validation": {"tokens": 2000},
        "mix": {"tokens": 60_000},
        "shuffle": True,
        "save_dropped": True,
    }


def assert_every_step_had_work(output):
    steps = output.manifest["sources"]["books"]["steps"]
    busy = {step["name"] for step in steps if step["dropped"] or step["documents_changed"]}
    assert busy >= {"repeated_lines", "repeated_passages", "percentile"}, steps
    assert output.totals["dropped"].keys() >= {"duplicate", "near_duplicate"}
    assert output.totals["documents_repeated"] and output.shards("validation")
