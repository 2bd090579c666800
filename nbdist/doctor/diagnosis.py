"""Runs every check on the facts of some nodes. Pure."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.doctor import checks
from nbdist.doctor.checks import Finding
from nbdist.doctor.facts import NodeFacts
from nbdist.errors import OptionError
from nbdist.placement.plan import Plan
from nbdist.text.units import count

FORMAT = 1


@dataclass(frozen=True)
class NodeReport:
    facts: NodeFacts
    plan: Plan | OptionError  # or why there is none
    pids: Sequence[int] = ()  # of its live ranks, by local rank


@dataclass(frozen=True, repr=False)
class Diagnosis:
    hosts: tuple[str, ...]
    findings: tuple[Finding, ...]

    @property
    def has_problems(self) -> bool:
        return any(finding.level == "problem" for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        findings = [{**vars(finding), "hosts": list(finding.hosts)} for finding in self.findings]
        return {"format": FORMAT, "hosts": list(self.hosts), "findings": findings}

    def __repr__(self) -> str:
        lines = []
        for finding in self.findings:
            some = 0 < len(finding.hosts) < len(self.hosts)
            where = f"[{', '.join(finding.hosts)}] " if some else ""
            lead = f"{finding.level:<9}{finding.check:<13}"
            for text in filter(None, (where + finding.fact, finding.fix and f"Fix: {finding.fix}")):
                for line in textwrap.wrap(text, 78, break_on_hyphens=False, break_long_words=False):
                    lines.append(lead + line)
                    lead = " " * len(lead)
        levels = [finding.level for finding in self.findings]
        counts = [
            count(levels.count(kind), kind) for kind in ("problem", "warning") if kind in levels
        ]
        place = self.hosts[0] if len(self.hosts) == 1 else f"{len(self.hosts)} nodes"
        return "\n".join([*lines, "", f"{' and '.join(counts) or 'Nothing is wrong'} on {place}."])


def diagnose(reports: Sequence[NodeReport], kernel_versions: Mapping[str, str]) -> Diagnosis:
    world_size = sum(len(r.plan.placements) for r in reports if isinstance(r.plan, Plan))
    sharing = any(isinstance(r.plan, Plan) and r.plan.shares_gpus for r in reports)
    hosts: dict[Finding, list[str]] = {}  # nodes with the same finding share a line
    for report in reports:
        for finding in _check(report, world_size, sharing):
            hosts.setdefault(finding, []).append(report.facts.host)
    order = list(dict.fromkeys(finding.check for finding in hosts))
    findings = [replace(finding, hosts=tuple(names)) for finding, names in hosts.items()]
    findings.sort(key=lambda finding: order.index(finding.check))
    nodes = [report.facts for report in reports]
    findings += checks.check_versions(kernel_versions, nodes)
    return Diagnosis(tuple(node.host for node in nodes), tuple(findings))


def _check(report: NodeReport, world_size: int, sharing: bool) -> Iterator[Finding]:
    node, plan = report.facts, report.plan
    yield from checks.check_driver(node)
    if isinstance(plan, Plan):
        yield from checks.check_nccl(node, plan.placements, sharing)
        yield from checks.check_gpu_processes(node, plan.placements, report.pids)
        yield from checks.check_cores(node, plan)
    else:
        fact, _, fix = str(plan).partition("\n")
        yield Finding("placement", "problem", fact, fix)
    yield from checks.check_shm(node)
    yield from checks.check_open_files(node, world_size)
    yield from checks.check_host_name(node)
