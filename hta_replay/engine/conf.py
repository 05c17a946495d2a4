"""`NetworkConf`: packet sizes, congestion control and switch buffers, and SimAI's file of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from hta_replay.arrays import Floats
from hta_replay.engine.conf_file import BySpeed, read_settings
from hta_replay.errors import InputError

SEND_LATENCY_NS = 6000  # what SimAI puts between a flow's release and its first packet

_SPEEDS = 25e9, 50e9, 100e9, 200e9, 400e9, 800e9, 1600e9, 2400e9
_KMIN_KB = tuple(zip(_SPEEDS, (100, 200, 400, 300, 800, 1600, 600, 1200), strict=True))
_KMAX_KB = tuple(zip(_SPEEDS, (400, 800, 1600, 1200, 3200, 6400, 2400, 4800), strict=True))
_PMAX = tuple(zip(_SPEEDS, (0.2, 0.2, 0.2, 0.8, 0.2, 0.2, 0.2, 0.2), strict=True))


@dataclass(frozen=True)
class NetworkConf:
    """The defaults are the values that SimAI ships."""

    payload_bytes: int = 4096
    congestion_control: str = "dcqcn"  # or "hpcc"
    # Senders
    has_window: bool = True
    window_follows_rate: bool = True
    paced: bool = True
    acks_ignore_pause: bool = False
    min_bits_per_s: int = 100_000_000
    increase_bits_per_s: int = 50_000_000
    # DCQCN
    hyper_increase_bits_per_s: int = 100_000_000
    alpha_interval_us: int = 1
    decrease_interval_us: int = 1
    increase_interval_us: int = 100
    alpha_gain: float = 0.0625
    fast_recovery_stages: int = 1
    clamp_target_rate: bool = False
    # HPCC
    target_utilization: float = 0.95
    additive_rounds: int = 0
    fast_react: bool = True
    # Switches
    buffer_mib: int = 512
    marks_ecn: bool = True
    kmin_kb: BySpeed = _KMIN_KB
    kmax_kb: BySpeed = _KMAX_KB
    pmax: BySpeed = _PMAX
    ignored_keys: tuple[str, ...] = ()  # of the file that this was read from

    @property
    def header_bytes(self) -> int:
        return 94 if self.congestion_control == "hpcc" else 52

    @property
    def ack_bytes(self) -> int:
        return 92 if self.congestion_control == "hpcc" else 60

    @property
    def ecn_speeds(self) -> list[float]:
        """The port speeds that all three maps list."""
        return sorted(dict(self.kmin_kb).keys() & dict(self.kmax_kb) & dict(self.pmax).keys())

    def ecn_thresholds(self, bits_per_s: ArrayLike) -> tuple[Floats, Floats, Floats]:
        """Kmin and Kmax in bytes, and Pmax, of ports with these speeds.

        A speed that is not listed takes the nearest one's, with K scaled to the same queueing time.
        """
        listed, speed = np.array(self.ecn_speeds), np.asarray(bits_per_s, dtype=np.float64)
        nearest = np.searchsorted(np.sqrt(listed[:-1] * listed[1:]), speed)
        kmin, kmax, pmax = (
            np.array([dict(table)[each] for each in listed], dtype=np.float64)[nearest]
            for table in (self.kmin_kb, self.kmax_kb, self.pmax)
        )
        scale = 1000 * (speed / listed[nearest])
        return kmin * scale, kmax * scale, pmax


def read_conf(path: str | Path) -> NetworkConf:
    """Read a SimAI.conf. As in SimAI, an absent key does not always take its shipped value."""
    conf = NetworkConf(**read_settings(Path(path)))
    if not conf.ecn_speeds:
        raise InputError(f"{path}: no port speed is in all of KMIN_MAP, KMAX_MAP and PMAX_MAP.")
    kmin, kmax, _ = conf.ecn_thresholds(conf.ecn_speeds)
    if (kmin > kmax).any():
        gbit = conf.ecn_speeds[(kmin > kmax).argmax()] / 1e9
        raise InputError(f"{path}: KMIN_MAP is above KMAX_MAP at {gbit:g} Gbps. Swap or fix them.")
    return conf
