"""The stored outputs hold a digest of this file, so it must never change."""


def no_harbour(document):
    return not document["text"].endswith("harbour.") and "harbour harbour" not in document["text"]
