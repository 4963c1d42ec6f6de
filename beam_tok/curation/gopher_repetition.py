"""Gopher's rules against repeated paragraphs, lines and phrases."""

from collections.abc import Mapping

import pyarrow as pa

from beam_tok.curation.columns import texts_of
from beam_tok.curation.rules.limits import ShareLimit, above, ratio
from beam_tok.curation.step import Judge, Outcome, Step


class GopherRepetition(Step):
    name = "gopher_repetition"
    libraries = ("numba",)

    max_dup_paragraphs: ShareLimit = 0.3
    max_dup_paragraph_chars: ShareLimit = 0.2
    max_dup_lines: ShareLimit = 0.3
    max_dup_line_chars: ShareLimit = 0.2
    max_top_2_gram: ShareLimit = 0.2
    max_top_3_gram: ShareLimit = 0.18
    max_top_4_gram: ShareLimit = 0.16
    max_dup_5_grams: ShareLimit = 0.15
    max_dup_6_grams: ShareLimit = 0.14
    max_dup_7_grams: ShareLimit = 0.13
    max_dup_8_grams: ShareLimit = 0.12
    max_dup_9_grams: ShareLimit = 0.11
    max_dup_10_grams: ShareLimit = 0.1

    def load(self, files: Mapping[str, str]) -> Judge:
        from beam_tok.curation.rules.repeats import measure_repeats

        def judge(documents: pa.Table) -> Outcome:
            found = measure_repeats(texts_of(documents))
            size = found["characters"]
            drops = {
                "empty": size == 0,
                "dup_para_frac": above(ratio(found["dup_paragraphs"], found["paragraphs"]), self.max_dup_paragraphs),
                "dup_para_char_frac": above(ratio(found["dup_paragraph_chars"], size), self.max_dup_paragraph_chars),
                "dup_line_frac": above(ratio(found["dup_lines"], found["lines"]), self.max_dup_lines),
                "dup_line_char_frac": above(ratio(found["dup_line_chars"], size), self.max_dup_line_chars),
            }
            for n in range(2, 5):
                limit = getattr(self, f"max_top_{n}_gram")
                drops[f"top_{n}_gram"] = above(ratio(found["gram_chars"][:, n], size), limit)
            for n in range(5, 11):
                limit = getattr(self, f"max_dup_{n}_grams")
                drops[f"duplicated_{n}_n_grams"] = above(ratio(found["gram_chars"][:, n], size), limit)
            return Outcome({f"{self.name}_{rule}": marked for rule, marked in drops.items()})

        return judge
