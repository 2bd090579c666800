"""A machine as JSON, for `nbdist topology --save` and `--from`. docs/placement.md has the keys."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbdist.errors import OptionError
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine, NumaNode
from nbdist.ranges import format_ranges, parse_ranges

FORMAT = 1


def load_machine(path: str | Path) -> Machine:
    fix = "`nbdist topology --save FILE` writes a file of the right form."
    try:
        return from_json(json.loads(Path(path).read_text(encoding="utf-8")))
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.\n{fix}") from None
    except KeyError as error:
        raise OptionError(f"{path} is not a machine: it lacks the key {error}.\n{fix}") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise OptionError(f"{path} is not a machine: {error}\n{fix}") from None


def save_machine(machine: Machine, path: str | Path) -> None:
    try:
        Path(path).write_text(json.dumps(to_json(machine), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise OptionError(
            f"Cannot write {path}: {error.strerror}.\nGive --save a file that you may write."
        ) from None


def from_json(data: Mapping[str, Any]) -> Machine:
    if not isinstance(data, Mapping):
        raise OptionError("it is not a JSON object.")
    if data.get("format", FORMAT) != FORMAT:
        raise OptionError(f"its format is {data['format']!r}, and this nbdist reads {FORMAT}.")
    numa = tuple(
        NumaNode(
            int(node["id"]),
            _cpus(node["cpus"] or "", "numa[].cpus"),
            tuple(int(distance) for distance in node.get("distances") or ()),
        )
        for node in data["numa"]
    )
    in_nodes = [cpu for node in numa for cpu in node.cpus]
    listed = data.get("allowed_cpus")
    allowed = tuple(sorted(in_nodes)) if listed is None else _cpus(listed, "allowed_cpus")
    if not allowed:
        raise OptionError("it allows no CPU.")
    cpus = {*in_nodes, *allowed}
    if data.get("cores"):
        cores = [_cpus(core, "cores") for core in data["cores"]]
        cores += [(cpu,) for cpu in cpus.difference(*cores)]
    else:
        cores = _regular_cores(
            cpus, int(data.get("threads_per_core") or 1), int(data.get("smt_offset") or 0)
        )
    gpus = sorted(
        (_gpu(entry, place) for place, entry in enumerate(data.get("gpus") or ())),
        key=lambda gpu: gpu.index,
    )
    visible = data.get("visible_gpus")
    _check_once(in_nodes, "numa[].cpus")
    _check_once((node.id for node in numa), "numa[].id")
    _check_once((cpu for core in cores for cpu in core), "cores")
    _check_once((gpu.index for gpu in gpus), "gpus[].index")
    _check_once(visible or (), "visible_gpus")
    if not {gpu.index for gpu in gpus}.issuperset(visible or ()):
        raise OptionError("visible_gpus names a GPU that is not in gpus.")
    quota = None if data.get("cpu_quota") is None else float(data["cpu_quota"])
    if quota is not None and not 0 < quota < float("inf"):
        raise OptionError(f"cpu_quota is {quota}, not a number of CPUs.")
    return Machine(
        name=str(data.get("name") or "machine"),
        numa=numa,
        cores=tuple(sorted(core for core in cores if core)),
        allowed_cpus=allowed,
        gpus=tuple(gpus),
        visible=None if visible is None else tuple(visible),
        l3=tuple(_cpus(cache, "l3") for cache in data.get("l3") or ()),
        cpu_quota=quota,
        in_slurm_job=bool(data.get("in_slurm_job")),
        notes=tuple(str(note) for note in data.get("notes") or ()),
    )


def to_json(machine: Machine) -> dict[str, Any]:
    widest = max(machine.cores, key=len)
    offset = widest[1] - widest[0] if len(widest) > 1 else 0
    regular = _regular_cores(machine.cpus, len(widest), offset) == sorted(machine.cores)
    return {
        "format": FORMAT,
        "name": machine.name,
        "numa": [
            {"id": node.id, "cpus": format_ranges(node.cpus), "distances": list(node.distances)}
            for node in machine.numa
        ],
        "threads_per_core": len(widest),
        "smt_offset": offset or None,
        "cores": None if regular else [format_ranges(core) for core in machine.cores],
        "gpus": [{**vars(gpu), "cpus": format_ranges(gpu.cpus)} for gpu in machine.gpus],
        "visible_gpus": None if machine.visible is None else list(machine.visible),
        "allowed_cpus": format_ranges(machine.allowed_cpus),
        "cpu_quota": machine.cpu_quota,
        "in_slurm_job": machine.in_slurm_job,
        "l3": [format_ranges(cache) for cache in machine.l3] or None,
        "recommended": None,
        "notes": list(machine.notes),
    }


def _gpu(entry: Mapping[str, Any], place: int) -> Gpu:
    texts = {key: str(entry[key]) for key in ("vendor", "pci", "uuid", "name") if entry.get(key)}
    numa = NO_NODE if entry.get("numa") is None else int(entry["numa"])
    cpus = _cpus(entry.get("cpus") or "", "gpus[].cpus")
    return Gpu(index=int(entry.get("index", place)), numa=numa, cpus=cpus, **texts)


def _cpus(text: object, key: str) -> Cpus:
    if not isinstance(text, str):
        raise OptionError(f'{key} must be a CPU list such as "0-7", not {text!r}.')
    return tuple(sorted(parse_ranges(text, key))) if text.strip() else ()


def _regular_cores(cpus: Iterable[int], threads: int, offset: int) -> list[Cpus]:
    """Cores whose threads lie `offset` apart, in blocks of `threads * offset` CPU numbers."""
    if threads < 2 or offset < 1:
        return [(cpu,) for cpu in sorted(cpus)]
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault((cpu // (threads * offset), cpu % offset), []).append(cpu)
    return [tuple(core) for core in cores.values()]


def _check_once(numbers: Iterable[int], key: str) -> None:
    seen = set()
    for number in numbers:
        if number in seen:
            raise OptionError(f"{key} has {number} twice.")
        seen.add(number)
