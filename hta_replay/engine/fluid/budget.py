"""How much slack a run takes: none, unless exact rates would take long.

Work is counted in the loop's steps, not in seconds, so a run repeats exactly on any machine.
A hundred million take about a second.
"""

from dataclasses import dataclass

# The first step costs next to no accuracy and ends most of the ripples, so it is taken early.
SLACKS = (0.0, 0.002, 0.005, 0.01, 0.02, 0.04)
WORK_A_FLOW = 500
EXACT_WORK = 10_000_000  # what a run of few flows may spend before the first step
LEAST_WORK = 400_000_000  # and before the others

_GRACE = 1 / 7  # of the budget: the first rates take a burst of work, which is no guide to the rest


@dataclass
class Budget:
    flows: int
    step: int = 0
    work: int = 0
    passages: int = 0

    def review(self, work: int, passages: int) -> float:
        """The slack from now on: a step more if the run, at its recent pace, would overspend."""
        pace = (work - self.work) / max(passages - self.passages, 1)
        expected = work + pace * (2 * self.flows - passages)
        budget = max(LEAST_WORK if self.step else EXACT_WORK, WORK_A_FLOW * self.flows)
        if work > _GRACE * budget and expected > budget:
            self.step = min(self.step + 1, len(SLACKS) - 1)
        self.work, self.passages = work, passages
        return SLACKS[self.step]
