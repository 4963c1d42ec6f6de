"""The reasons for a drop that more than one part must know. Manifests store them, so none may be respelled."""

NOT_SAMPLED, NOT_IN_MIX = "not_sampled", "not_in_mix"
EMPTY_TEXT, TOO_SHORT, TOO_LONG, LANGUAGE = "empty_text", "too_short", "too_long", "language"
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
USER_STEP = "user_step"
NO_TOKENS, TOO_MANY_TOKENS, NO_LOSS = "no_tokens", "too_many_tokens", "no_loss"
TAIL = "tail"
TEMPLATE_OMITS = "template_omits"
WHERE = "where_"  # followed by the column

LEFT_OUT = (NOT_IN_MIX, NOT_SAMPLED)  # by choice; nothing is wrong with these documents
BY_TOKENIZING = (NO_TOKENS, TOO_MANY_TOKENS, NO_LOSS)
UNSAVED_DROPS = (*LEFT_OUT, *BY_TOKENIZING)  # even with save_dropped
BAD_RECORD_REASONS = frozenset(
    {
        *("invalid_json", "invalid_quotes", "invalid_record", "invalid_utf8", "missing_field", "not_an_object"),
        *("binary_text", "repeated_header", "too_deep", "too_large", "wrong_cell_count", "wrong_digest", "wrong_type"),
        *("bad_messages", "control_token", "nothing_to_learn", "template_rejects", "unencodable", "unsure_mask"),
        TEMPLATE_OMITS,
    }
)
_NO_DOCUMENT_STARTS = ("binary_file", "member_", "warc_", "http_", "not_html", "not_text", "page_too_large")


def means_no_document(reason: str) -> bool:
    """Whether a reader's reason is that of a sound record with no document in it, such as a crawler's request."""
    return reason.startswith(_NO_DOCUMENT_STARTS)
