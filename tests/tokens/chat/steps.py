"""Steps of a user's, for the tests of curating conversations."""


def shout(document):
    return {"text": document["text"].upper()}


def shout_if_long(document):
    return len(document["text"]) > 12 and shout(document)


def sign_if_long(document):
    return len(document["text"]) > 12 and {"text": document["text"] + "\nBye"}
