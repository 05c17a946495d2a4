"""Which rank belongs to which communication group, laid out as SimAI's rank mapping is."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from hta_replay.arrays import Ints
from hta_replay.collectives.groups import named_group
from hta_replay.collectives.match import Collectives
from hta_replay.fabric.model import MOST_GPUS
from hta_replay.whole_file import whole_file


def groups_path(flows_path: Path) -> Path:
    return flows_path.with_name(f"{flows_path.stem}_rank_mapping.csv")


def write_groups(run: Collectives, path: Path, gpus: Ints | None = None) -> None:
    """A row for each kind of parallelism that the trace names, and for each other group.

    With `gpus`, which has each rank's, members are written as those.
    """
    configured = (
        named_group(name, "", 0, events.process.metadata, run.world_size)
        for events in run.processes
        for name in events.process.metadata.groups
    )
    rows: dict[str, set[tuple[int, ...]]] = defaultdict(set)
    for group in (*run.groups, *configured):
        if not group.assumed and 0 < len(group.ranks) <= MOST_GPUS:
            # The prefix and the plain letters keep a spreadsheet from running a name.
            plain = re.sub(r"[^\w.-]", "_", group.name, flags=re.ASCII)
            rows[f"{group.role}_group" if group.role else f"group_{plain}"].add(tuple(group.ranks))
    everyone = ("all_nodes", {tuple(range(min(run.world_size, MOST_GPUS)))})
    with whole_file(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["group", "size", "rank_groups"])
        for name, groups in (*sorted(rows.items()), everyone):
            members = sorted(map(list, groups))
            if gpus is not None:
                members = [[int(gpus[r]) for r in ranks if 0 <= r < len(gpus)] for ranks in members]
            listed = " ".join(str(ranks).replace(" ", "") for ranks in members)
            writer.writerow([name, len(members[0]), listed])
