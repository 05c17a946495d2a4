"""What kind of work an event is, from its category and its name."""

import re
from collections.abc import Mapping
from enum import IntEnum

from hta_replay.errors import InputError


class Kind(IntEnum):
    """The codes of the frame's `kind` column. The first four are the device's work."""

    COMPUTE = 0
    COMMUNICATION = 1
    FUSED = 2  # both of the above in one kernel
    MEMORY = 3
    DEVICE_SYNC = 4
    DEVICE_ANNOTATION = 5
    OPERATOR = 6
    API_CALL = 7
    ANNOTATION = 8
    PYTHON = 9
    HOST_COMMUNICATION = 10  # a Gloo call
    OTHER = 11


LAST_DEVICE_WORK = Kind.MEMORY
LAST_ON_DEVICE = Kind.DEVICE_ANNOTATION

_MODERN_CATEGORIES = {
    "operator": "cpu_op",
    "runtime": "cuda_runtime",
    "kernel": "kernel",
    "memcpy": "gpu_memcpy",
    "memset": "gpu_memset",
    "user": "gpu_user_annotation",
}
_CATEGORY_KINDS = {
    "kernel": Kind.COMPUTE,
    "mtia_ccp_events": Kind.COMPUTE,
    "gpu_memcpy": Kind.MEMORY,
    "gpu_memset": Kind.MEMORY,
    "cuda_sync": Kind.DEVICE_SYNC,
    "cuda_event": Kind.DEVICE_SYNC,
    "gpu_user_annotation": Kind.DEVICE_ANNOTATION,
    "cpu_op": Kind.OPERATOR,
    "cuda_runtime": Kind.API_CALL,
    "cuda_driver": Kind.API_CALL,
    "mtia_runtime": Kind.API_CALL,
    "xpu_runtime": Kind.API_CALL,
    "xpu_driver": Kind.API_CALL,
    "privateuse1_runtime": Kind.API_CALL,
    "privateuse1_driver": Kind.API_CALL,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
}

# The first pattern found in a kernel's name decides; a kernel that has none is compute.
# Bare words such as reduce, scatter, dispatch and combine also occur in compute kernels.
KERNEL_PATTERNS = {
    # FlashInfer and TensorRT-LLM all-reduce with a norm; DeepGEMM's experts with their all-to-all
    r"allreduce_fusion_kernel|AllreduceFusionKernel|mega_moe": Kind.FUSED,
    r"(?i:nccl|rccl|msccl)|\bhccl|oneccl_": Kind.COMMUNICATION,
    # vLLM and SGLang
    r"cross_device_(reduce|all_gather)|mnnvl_(lamport|multimem)_": Kind.COMMUNICATION,
    r"quickreduce::allreduce|\ball_reduce_(one|two)_shot_(\w+_)?kernel": Kind.COMMUNICATION,
    # PyTorch symmetric memory
    r"multimem_(all_reduce|all_gather|one_shot_reduce)_kernel": Kind.COMMUNICATION,
    r"(one|two)_shot_all_reduce_kernel": Kind.COMMUNICATION,
    r"\b(barrier|put_signal|wait_signal)_kernel|allToAllV|exchangeSplitAndOffset": (
        Kind.COMMUNICATION
    ),
    # FlashInfer and TensorRT-LLM
    r"trtllm_mnnvl_allreduce::|twoshotAllreduceKernel": Kind.COMMUNICATION,
    r"moeA2A(Dispatch|Combine)Kernel": Kind.COMMUNICATION,
    # DeepEP, without its local layout and epilogue kernels
    r"(deep_ep|dpsk::ep)::(legacy::)?(intranode|internode|internode_ll)::"
    r"(dispatch|combine|notify_dispatch|cached_notify|barrier)": Kind.COMMUNICATION,
    r"deep_ep::elastic::((hybrid_)?(dispatch|combine)|barrier|pp_send|pp_recv)_impl": (
        Kind.COMMUNICATION
    ),
    # MoRI, without its copies to and from staging buffers
    r"\bEp(Dispatch|Combine)Int(ra|er)Node\w*Kernel": Kind.COMMUNICATION,
    r"nvshmemi_proxy_rma_entrypoint|barrier_on_stream_kernel": Kind.COMMUNICATION,
    # MTIA files its copies with its kernels
    r"^dma_request": Kind.MEMORY,
}

KernelPatterns = list[tuple[re.Pattern[str], Kind]]

# Old traces file these under operators.
_ANNOTATION_PREFIXES = ("ProfilerStep", "nccl:", "Optimizer.", "enumerate(DataLoader)")


def modern_category(category: str) -> str:
    return _MODERN_CATEGORIES.get(category.lower(), category)


def kind_of_category(category: str) -> Kind:
    return _CATEGORY_KINDS.get(category.lower(), Kind.OTHER)


def kernel_patterns(
    user_patterns: Mapping[str, str], whole_names: Mapping[str, str] | None = None
) -> KernelPatterns:
    """The user's patterns, then any names that a timeline lists, and last the built-in ones."""
    kinds = {kind.name.lower(): kind for kind in Kind if kind <= LAST_DEVICE_WORK}
    for pattern, kind in user_patterns.items():
        if kind not in kinds:
            raise InputError(f"{pattern}={kind}: a kernel's kind is one of {', '.join(kinds)}.")
    rows = [(pattern, kinds[kind]) for pattern, kind in user_patterns.items()]
    rows += [(rf"\A{re.escape(name)}\Z", kinds[k]) for name, k in (whole_names or {}).items()]
    return [(name_pattern(pattern), kind) for pattern, kind in [*rows, *KERNEL_PATTERNS.items()]]


def name_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{pattern!r} is not a regular expression: {error}.") from error


def refine_kind(kind: Kind, name: str, patterns: KernelPatterns) -> Kind:
    """The kind of an event with this name, in a category that suggests `kind`."""
    if kind == Kind.COMPUTE:
        return next((found for pattern, found in patterns if pattern.search(name)), kind)
    if kind in (Kind.OPERATOR, Kind.ANNOTATION):
        if name.startswith("gloo:") and not name.startswith("gloo::"):
            return Kind.HOST_COMMUNICATION
        if name.lstrip().startswith(_ANNOTATION_PREFIXES):
            return Kind.ANNOTATION
    return kind
