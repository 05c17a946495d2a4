"""Text for CSV files that a spreadsheet leaves as it is."""

import pyarrow as pa
import pyarrow.compute as pc

# Text that a spreadsheet, or our reader, could take for a formula, a number or a date
_NOT_PLAINLY_TEXT = r"(?i)^([^\pL_]|(true|false|nan|inf|infinity)$|nan\(|[a-z]{3,9}[-/ ]\d{1,4}$)"


def as_plain_text(texts: pa.Array) -> pa.Array:
    """With an apostrophe before each text that could be taken for something else."""
    distinct = texts.dictionary_encode()
    safe = pc.replace_substring_regex(distinct.dictionary, f"(?s)({_NOT_PLAINLY_TEXT}.*)", r"'\1")
    return safe.take(distinct.indices)
