"""C4's rules: remove the lines that are not prose, and drop what has code, filler or too little left."""

import itertools
import re
import sys
from collections.abc import Mapping

import pyarrow as pa

from beam_tok.curation.columns import texts_of
from beam_tok.curation.rules.limits import CountLimit, below
from beam_tok.curation.step import Finding, Judge, Outcome, Step
from beam_tok.wording import beside_limit

_SIGNS = {"c4_lorem_ipsum": re.compile("lorem ipsum", re.IGNORECASE), "c4_curly_bracket": re.compile("{")}


class C4(Step):
    name = "c4"
    rewrites = True
    libraries = ("numba",)

    max_word_length: CountLimit = 1000
    remove_citations: bool = True
    terminal_mark: bool = True
    min_line_words: CountLimit = 3
    lorem_ipsum: bool = True
    javascript: bool = True
    curly_bracket: bool = True
    policy: bool = True
    min_sentences: CountLimit = 5

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.rules.cleaning import DROPS, REMOVALS, LineRules, clean
        from beam_tok.curation.rules.sentences import count_inner_sentences

        rules = LineRules(
            max_word_length=sys.maxsize if self.max_word_length == "off" else self.max_word_length,
            min_line_words=0 if self.min_line_words == "off" else self.min_line_words,
            **self.model_dump(exclude={"when", "max_word_length", "min_line_words", "min_sentences"}),
        )

        def judge(documents: pa.Table) -> Outcome:
            texts, lines, sentences = clean(texts_of(documents), rules)
            # Each kept line has a sentence, so only texts of few lines need a closer look.
            few = below(sentences, self.min_sentences)
            sentences[few] += count_inner_sentences(texts.filter(few))
            drops = {f"{self.name}_{rule}": lines[rule] > 0 for rule in DROPS}
            drops[f"{self.name}_too_few_sentences"] = below(sentences, self.min_sentences)

            def explain(reason: str, row: int) -> Finding:
                if sign := _SIGNS.get(reason):
                    found = itertools.islice(sign.finditer(texts_of(documents)[row].as_py()), 20)
                    return Finding(f'a line holds "{sign.pattern}"', [match.span() for match in found])
                note = beside_limit(sentences[row], "min_sentences", int(self.min_sentences))
                return Finding(f"{note}, in the lines that c4 keeps")

            counts = {f"lines_{rule}": int(lines[rule].sum()) for rule in REMOVALS}
            return Outcome(drops, text=texts, counts=counts, explain=explain)

        return judge
