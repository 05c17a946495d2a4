"""`NetworkConf`: packet sizes, congestion control and switch buffers, as SimAI ships them."""

from dataclasses import dataclass

SEND_LATENCY_NS = 6000  # what SimAI puts between a flow's release and its first packet


@dataclass(frozen=True)
class NetworkConf:
    payload_bytes: int = 4096
    congestion_control: str = "dcqcn"  # or "hpcc"
