"""The result of `explain()`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import indent

from gpurt.ep import PlanReport
from gpurt.session.weight_totals import WeightTotal


@dataclass(frozen=True)
class Placement:
    name: str
    domain: str
    op_type: str
    provider: str
    declined: Mapping[str, str]  # the reason of each provider that was asked earlier


@dataclass(frozen=True)
class OrtEpAssignedSubgraph:
    """One group of nodes, which one provider runs as a whole."""

    ep_name: str
    nodes: tuple[Placement, ...]

    def get_nodes(self) -> list[Placement]:
        return list(self.nodes)


@dataclass(frozen=True)
class Explanation:
    """Where each node runs, and the plans that runs have made so far. Print it to read it."""

    placements: tuple[Placement, ...]
    plans: tuple[PlanReport, ...]
    groups: tuple[OrtEpAssignedSubgraph, ...]  # in the order in which they run
    weights: tuple[WeightTotal, ...]
    is_compiled: bool  # its kernels and precision come from a payload

    def __str__(self) -> str:
        counts = Counter(placement.provider for placement in self.placements)
        lines = [f"{name}: {count} nodes" for name, count in counts.items()]
        for placement in self.placements:
            for provider, reason in placement.declined.items():
                lines.append(f"  {provider} declines {placement.op_type} {placement.name!r}: {reason}")
        for number, plan in enumerate(self.plans, 1):
            lines.append(f"Plan {number}, on {plan.provider}")
            sections = {
                "Guards": plan.guards,
                "Steps": plan.steps,
                "Kernels": plan.choices,
                "Notes": plan.notes,
            }
            for title, entries in sections.items():
                lines += [f"  {title}", *(indent(str(each), "    ") for each in entries)] if entries else []
        return "\n".join(lines)
