"""Every chat template in TRL's package, against transformers' ids and TRL's marked twins. `-s` shows the counts."""

import collections
import datetime
import itertools
import json
import re
import subprocess
from pathlib import Path

from beam_tok import ConfigError
from beam_tok.tokens.chat.frames import Frames
from beam_tok.tokens.chat.loss_mask import Controls
from beam_tok.tokens.chat.messages import parse_conversation
from beam_tok.tokens.chat.template import ChatTemplate
from beam_tok.tokens.engines import load_reference
from tests.services.environments import environment
from tests.tokens.chat.support import (
    CONVERSATIONS,
    REFERENCE_PACKAGES,
    chat_encoder,
    outcomes,
    resolved,
    shown,
    varied_conversations,
)

# Besides white space, some twins teach what the generation prompt supplies, or an EOS after the last end token.
TWINS_SURPLUS = {"<think>", "<|channel>thought", "</s>"}
WORDS = r"(?:said|heard)\d"


def trl_templates():
    (folder,) = environment("--no-deps", "trl==1.20.*").parents[1].glob("**/trl/chat_templates")
    return folder


def holds_all(text, conversation):
    given = re.findall(WORDS, json.dumps([conversation.texts(), conversation.tools]))
    thoughts = [word for each in conversation.messages for word in re.findall(WORDS, each.get("thinking", ""))]
    return collections.Counter(given) - collections.Counter(thoughts) <= collections.Counter(re.findall(WORDS, text))


def faults(ids, mask, right, twin, decode):
    if ids != right["ids"]:
        yield f"the ids of {decode(ids)!r}"
        return
    if right["mask"]:
        yield from ["not its own marks"] * (mask != list(map(bool, right["mask"])))
        return
    text = shown(ids, mask, decode)
    taught = re.findall("«(.*?)»", text, re.DOTALL)
    if "heard" in "".join(taught) or "said" in re.sub("«.*?»", "", text, flags=re.DOTALL):
        yield f"the words in {text!r}"
    if twin and twin["ids"] == ids:
        runs = itertools.groupby(zip(ids, mask, twin["mask"], strict=True), lambda each: each[1] - each[2])
        for side, run in runs:
            differing = decode([each[0] for each in run]).strip()
            if side and differing and not (side < 0 and differing in TWINS_SURPLUS):
                yield f"{differing!r} in {text!r}"
    elif any(re.search(r"(?:^|\|>|turn>)(?:assistant|model)\n", each) for each in taught):
        yield f"a header in {text!r}"


def test_nine_in_ten_templates_are_right_and_none_is_wrong(tmp_path):
    templates = trl_templates()
    (tmp_path / "conversations.json").write_text(json.dumps(CONVERSATIONS))
    script, folder = Path(__file__).parent / "trainers/chat_reference.py", tmp_path / "tokenizer"
    command = [environment(*REFERENCE_PACKAGES), script, templates, tmp_path / "conversations.json", folder]
    reference = json.loads(subprocess.check_output(command))
    _, files, _ = resolved(folder)
    decode = load_reference(files.main, files.content, "text").decode
    conversations = [parse_conversation(*each) for each in CONVERSATIONS]

    verdicts, wrong, counts = collections.defaultdict(list), {}, collections.Counter()
    for name, rights in reference.items():
        assert rights[0], f"transformers can't use {name}"
        try:
            made = chat_encoder(folder, chat_template=str(templates / f"{name}.jinja")).encode(conversations)
        except ConfigError:
            verdicts["refused"].append(name)
            continue
        twins = reference.get(f"{name}_training", [None] * len(rights))
        refuses_some = False
        for row, (right, twin) in enumerate(zip(rights, twins, strict=True)):
            if right and row in made.failures:
                if made.failures[row].reason != "template_omits":
                    refuses_some = True
                elif holds_all(decode(right["ids"]), conversations[row]):
                    wrong[name] = f"conversation {row}: {made.failures[row].message}"
                counts[made.failures[row].reason] += 1
            elif right:
                own = slice(*made.tokens.offsets[row : row + 2])
                counts["conversations"] += 1
                if row not in made.trimmed and not holds_all(decode(made.tokens.ids[own].tolist()), conversations[row]):
                    wrong[name] = f"conversation {row}: something is left out"
                counts["with a twin's mask"] += bool(twin and twin["ids"] == right["ids"] and not right["mask"])
                for fault in faults(made.tokens.ids[own].tolist(), made.mask[own].tolist(), right, twin, decode):
                    wrong[name] = f"conversation {row}: {fault}"
        verdict = "refused in part" if refuses_some else "right, marked" if rights[0]["mask"] else "right, unmarked"
        verdicts["wrong" if name in wrong else verdict].append(name)

    print({verdict: len(names) if len(names) > 9 else names for verdict, names in verdicts.items()}, counts)
    assert wrong == {}
    assert len(verdicts["right, unmarked"]) >= 0.9 * (len(reference) - len(verdicts["right, marked"])) > 50


def test_most_templates_have_frames_and_they_give_what_rendering_gives(monkeypatch):
    conversations, paths, framed = varied_conversations(90), sorted(trl_templates().glob("*.jinja"))[::5], 0
    for path in paths:
        source = path.read_text(encoding="utf-8")
        tokens = sorted({"<s>", "</s>", *re.findall(r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]", source)})
        controls = Controls({token: n for n, token in enumerate(tokens)}, [each for each in tokens if "think" in each])
        template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, datetime.date(2024, 7, 26), controls)
        made = list(outcomes(template, conversations))
        framed += any(map(template._frames.filled, conversations))
        with monkeypatch.context() as patch:
            patch.setattr(Frames, "filled", lambda self, conversation: None)
            assert made == list(outcomes(template, conversations)), path.name
    assert framed >= 0.85 * len(paths)
