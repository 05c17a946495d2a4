from hta_replay.fabric.routing import flow_hash


def test_the_hash_is_the_one_that_ns3_uses():
    ports = 10_000 | 100 << 16
    assert flow_hash(0, 9, ports, 18) == 0xA4C7F659
    assert flow_hash(0, 9, ports, 0x8BADF00D) == 0xB15301BC
