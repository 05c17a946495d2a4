import re
from dataclasses import replace
from pathlib import Path

import pytest

from hta_replay.engine.conf import NetworkConf, read_conf
from hta_replay.errors import InputError

SHIPPED = (Path(__file__).parent / "ns3" / "shipped.conf").read_text()
UNUSED = ("USE_DYNAMIC_PFC_THRESHOLD", "L2_CHUNK_SIZE", "GLOBAL_T")
NEXT_LINE = SHIPPED.count("\n") + 1


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "SimAI.conf").write_bytes(text.encode())
        return read_conf(tmp_path / "SimAI.conf")

    return read


def without(*keys):
    return re.sub(rf"(?m)^({'|'.join(keys)}) .*\n", "", SHIPPED)


@pytest.mark.parametrize(
    "text",
    [
        SHIPPED,
        "\ufeff" + SHIPPED.replace("\n", " \r\n\r\n").replace(" ", "\t"),
        SHIPPED.replace("\n", "\r"),
        SHIPPED.replace(" 400000000000 ", "\n  400000000000 "),
        SHIPPED.replace("\nRATE_", " RATE_"),
        SHIPPED.replace("50Mb/s", "0.05Gbps").replace("100Mb/s", "12.5 MB/s"),
        SHIPPED + "# CC_MODE 3\nBUFFER_SIZE 512  # MiB\nLINK_DOWN 0 0 0",
    ],
    ids=["plain", "windows", "cr", "wrapped", "joined", "units", "comments"],
)
def test_the_shipped_file_gives_the_defaults_however_it_is_saved(read, text):
    assert read(text) == NetworkConf(ignored_keys=UNUSED)


def test_file_names_and_other_keys_without_effect_are_named(read):
    conf = read(SHIPPED + "FLOW_FILE /etc/flow1.txt\nSIMULATOR_STOP_TIME 40000.00\nPINT_PROB 1.0\n")
    assert conf.ignored_keys == (*UNUSED, "FLOW_FILE", "SIMULATOR_STOP_TIME", "PINT_PROB")


def test_an_absent_key_takes_what_simai_takes_and_not_the_shipped_value(read):
    conf = read(without("PACKET_PAYLOAD_SIZE", "VAR_WIN", "BUFFER_SIZE", "ALPHA_RESUME_INTERVAL"))
    absent = {"payload_bytes": 1000, "window_follows_rate": False, "buffer_mib": 16}
    assert conf == NetworkConf(**absent, alpha_interval_us=55, ignored_keys=UNUSED)


def test_hpcc_has_longer_headers_and_needs_none_of_dcqcns_keys(read):
    conf = read(without("RP_TIMER", "RATE_HAI") + "CC_MODE 3\n")
    assert (conf.congestion_control, conf.header_bytes, conf.ack_bytes) == ("hpcc", 94, 92)


def test_hpccs_variants_do_not_matter_to_dcqcn(read):
    assert read(SHIPPED + "MULTI_RATE 1\n").congestion_control == "dcqcn"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("CC_MODE 7", "no other congestion control is modelled"),
        ("CC_MODE 3 MULTI_RATE 1", "MULTI_RATE is '1'. Give 0"),
        ("L2_ACK_INTERVAL 10", "Give 1"),
        ("ERROR_RATE_PER_LINK 0.0001", "Give 0"),
        ("LINK_DOWN 2000 1 9", "Give 0 0 0"),
        ("PACKET_PAYLOAD_SIZE 0", "whole number from 1"),
        ("PACKET_PAYLOAD_SIZE 4 096", "whole number"),
        ("BUFFER_SIZE 1.5", "whole number"),
        ("BUFFER_SIZE 1e999", "whole number"),
        ("BUFFER_SIZE", "is ''"),
        ("EWMA_GAIN 0,06", "number from 0 to 1"),
        ("HAS_WIN yes", "0 or 1"),
        ("RATE_AI fast", "such as 50Mb/s"),
        ("KMIN_MAP 2 400000000000 800", "that many pairs"),
        ("PMAX_MAP 1 400000000000 20", "from 0 to 1"),
        ("cc_mode 3", "in capitals"),
        ("CC_MODE=3", "is no key"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(read, line, cause):
    with pytest.raises(InputError, match=f"SimAI.conf, line {NEXT_LINE}: .*{cause}"):
        read(SHIPPED + line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (without("RATE_AI", "RP_TIMER", "KMAX_MAP"), "lacks RATE_AI, RP_TIMER, KMAX_MAP"),
        (SHIPPED + "KMIN_MAP 1 400000000000 5000", "above KMAX_MAP at 400 Gbps"),
        (SHIPPED + "KMIN_MAP 1 10000000000 50", "no port speed is in all"),
        ("x" * 2**21, "limit of 1,048,576 bytes"),
    ],
    ids=["missing", "swapped", "disjoint", "huge"],
)
def test_a_file_that_cannot_run_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="can't be read"):
        read_conf(tmp_path / "none.conf")


def test_an_unlisted_speed_takes_the_nearest_thresholds_scaled():
    kmin, kmax, pmax = NetworkConf().ecn_thresholds([400e9, 10e9, 250e9, 4800e9])
    assert kmin.tolist() == [800_000, 40_000, 375_000, 2_400_000]
    assert kmax.tolist() == [3_200_000, 160_000, 1_500_000, 9_600_000]
    assert pmax.tolist() == [0.2, 0.2, 0.8, 0.2]
    assert replace(NetworkConf(), pmax=((400e9, 0.5),)).ecn_speeds == [400e9]
