"""What the names that vLLM and SGLang give their files say. vLLM's `rank` is within a replica."""

import re
from pathlib import PurePath
from typing import NamedTuple

_N = r"\d{1,6}"
_VLLM = re.compile(
    rf"(?P<label>.*?)dp(?P<dp>{_N})_pp(?P<pp>{_N})_tp(?P<tp>{_N})(_[a-z]+{_N})*_rank{_N}\."
)
_SGLANG = re.compile(
    rf"(?P<label>.*?)TP-(?P<tp>{_N})(-DP-(?P<dp>{_N}))?(-PP-(?P<pp>{_N}))?(-EP-{_N})?"
    r"(?P<stage>-[A-Z_]+)?\.trace\."
)
_BY_PRODUCTS = {
    re.compile(r"\.async_llm\."): "is vLLM's front end, not a rank",
    re.compile(r"^merged-.*\.trace\.json"): "is SGLang's merged copy of the ranks' files",
}


class Named(NamedTuple):
    engine: str
    label: str  # what the files of one recording share: a prefix, an id, a stage
    dp: int
    pp: int
    tp: int  # SGLang counts it over all data-parallel ranks of attention


def named_by_engine(file: str) -> Named | None:
    for engine, pattern in ("vLLM", _VLLM), ("SGLang", _SGLANG):
        if found := pattern.match(PurePath(file).name):
            label = found["label"] + (found.groupdict().get("stage") or "")
            return Named(engine, label, *(int(found[key] or 0) for key in ("dp", "pp", "tp")))
    return None


def by_product(file: str) -> str | None:
    """Why a file that an engine writes beside its ranks' traces is none of them."""
    name = PurePath(file).name
    return next((why for pattern, why in _BY_PRODUCTS.items() if pattern.search(name)), None)
