"""Run a plan on a fabric, under one of the network models."""

from typing import Literal

from hta_replay.engine.conf import NetworkConf
from hta_replay.engine.fluid.run import run_fluid
from hta_replay.engine.framing import ideal_times
from hta_replay.engine.plan import Plan, Schedule, Watch
from hta_replay.errors import InputError
from hta_replay.fabric.model import Fabric

Model = Literal["fluid", "packet"]


def run_plan(
    plan: Plan,
    fabric: Fabric,
    conf: NetworkConf | None = None,
    model: Model = "fluid",
    watch: Watch = Watch(),  # noqa: B008 (a tuple)
) -> Schedule:
    """When each task starts and ends. The same plan always gives the same schedule.

    Without `conf`, the fluid model's links are plain pipes, with no headers and no
    acknowledgements, and the packet model takes SimAI's shipped values.
    """
    if model == "fluid":
        return run_fluid(plan, fabric, conf, watch)
    if model != "packet":
        raise InputError(f"There is no network model {model!r}. Choose fluid or packet.")
    from hta_replay.engine.packet.run import run_packets

    conf = conf or NetworkConf()
    schedule = run_packets(plan, fabric, conf, watch)
    return schedule._replace(ideal_ns=ideal_times(plan.flows, schedule.start_ns, fabric, conf))
