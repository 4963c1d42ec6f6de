"""C4's rules: remove the lines that are not prose, and drop what has code, filler or too little left."""

import sys
from collections.abc import Mapping

import pyarrow as pa

from beam_tok.curation.columns import texts_of
from beam_tok.curation.rules.limits import CountLimit, below
from beam_tok.curation.step import Judge, Outcome, Step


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
            **self.model_dump(exclude={"max_word_length", "min_line_words", "min_sentences"}),
        )

        def judge(documents: pa.Table) -> Outcome:
            texts, lines, sentences = clean(texts_of(documents), rules)
            # Each kept line has a sentence, so only texts of few lines need a closer look.
            few = below(sentences, self.min_sentences)
            sentences[few] += count_inner_sentences(texts.filter(few))
            drops = {f"{self.name}_{rule}": lines[rule] > 0 for rule in DROPS}
            drops[f"{self.name}_too_few_sentences"] = below(sentences, self.min_sentences)
            return Outcome(drops, text=texts, counts={f"lines_{rule}": int(lines[rule].sum()) for rule in REMOVALS})

        return judge
