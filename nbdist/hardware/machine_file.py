"""A machine as JSON, for `nbdist topology --save` and `--from`. docs/placement.md has the keys."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import json_file
from nbdist.options.values import brief
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine, NumaNode
from nbdist.text.ranges import LARGEST, format_ranges, parse_ranges

FORMAT = 1

_MOST_MIB = 4
_MOST_CPUS = 8192  # the most that Linux can be built for
_MOST_PARTS = {"numa": 1024, "gpus": 512, "cores": _MOST_CPUS, "l3": _MOST_CPUS}


def load_machine(path: str | Path) -> Machine:
    fix = "`nbdist topology --save FILE` writes a file of the right form."
    try:
        return from_json(json_file.read_object(path, _MOST_MIB))
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.\n{fix}") from None
    except KeyError as error:
        raise OptionError(f"{path} is not a machine: it lacks the key {error}.\n{fix}") from None
    except ValueError as error:
        raise OptionError(f"{path} is not a machine: {str(error).rstrip('.')}.\n{fix}") from None


def save_machine(machine: Machine, path: str | Path) -> None:
    try:
        Path(path).write_text(json.dumps(to_json(machine), indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise OptionError(
            f"Cannot write {path}: {error.strerror}.\nGive --save a file that you may write."
        ) from None


def from_json(data: Mapping[str, Any]) -> Machine:
    """Raises KeyError or ValueError."""
    if (version := _number(data.get("format", FORMAT), "format")) != FORMAT:
        raise ValueError(f"its format is {version}, and this nbdist reads {FORMAT}")
    if "numa" not in data:
        raise KeyError("numa")
    numa = tuple(map(_numa_node, _list(data, "numa", dict)))
    _check_once((cpu for node in numa for cpu in node.cpus), "numa[].cpus")
    in_nodes = [cpu for node in numa for cpu in node.cpus]
    listed = data.get("allowed_cpus")
    allowed = tuple(sorted(in_nodes)) if listed is None else _cpus(listed, "allowed_cpus")
    if not allowed:
        raise ValueError("it allows no CPU")
    cpus = {*in_nodes, *allowed}
    if cores := _cpu_lists(data, "cores"):
        cores += [(cpu,) for cpu in cpus.difference(*cores)]
    else:
        threads = _number(data.get("threads_per_core") or 1, "threads_per_core")
        cores = _regular_cores(cpus, threads, _number(data.get("smt_offset") or 0, "smt_offset"))
    gpus = sorted(
        (_gpu(entry, place) for place, entry in enumerate(_list(data, "gpus", dict))),
        key=lambda gpu: gpu.index,
    )
    visible = [_number(index, "visible_gpus") for index in _list(data, "visible_gpus")]
    _check_once((node.id for node in numa), "numa[].id")
    _check_once((gpu.index for gpu in gpus), "gpus[].index")
    _check_once(visible, "visible_gpus")
    if not {gpu.index for gpu in gpus}.issuperset(visible):
        raise ValueError("visible_gpus names a GPU that is not in gpus")
    quota = json_file.decode(float | None, data.get("cpu_quota"), key="cpu_quota")
    if quota == 0:
        raise ValueError("cpu_quota is 0, not a number of CPUs")
    return Machine(
        name=_text(data.get("name") or "machine"),
        numa=numa,
        cores=tuple(sorted(cores)),
        allowed_cpus=allowed,
        gpus=tuple(gpus),
        visible=None if data.get("visible_gpus") is None else tuple(visible),
        l3=tuple(_cpu_lists(data, "l3")),
        cpu_quota=quota,
        in_slurm_job=json_file.decode(bool, data.get("in_slurm_job") or False, key="in_slurm_job"),
        notes=tuple(map(_text, _list(data, "notes"))),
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


def _numa_node(entry: Mapping[str, Any]) -> NumaNode:
    distances = tuple(_number(each, "numa[].distances") for each in _list(entry, "distances"))
    cpus = _cpus(entry["cpus"] or "", "numa[].cpus")
    return NumaNode(_number(entry["id"], "numa[].id"), cpus, distances)


def _gpu(entry: Mapping[str, Any], place: int) -> Gpu:
    texts = {key: _text(entry[key]) for key in ("vendor", "pci", "uuid", "name") if entry.get(key)}
    numa = NO_NODE if entry.get("numa") is None else _number(entry["numa"], "gpus[].numa", NO_NODE)
    cpus = _cpus(entry.get("cpus") or "", "gpus[].cpus")
    index = _number(entry.get("index", place), "gpus[].index")
    return Gpu(index=index, numa=numa, cpus=cpus, **texts)


def _list(holder: Mapping[str, Any], key: str, kind: type = object) -> list[Any]:
    found = holder.get(key) or []
    if not (isinstance(found, list) and all(isinstance(each, kind) for each in found)):
        raise ValueError(
            f"{key} must be a list{' of objects' * (kind is dict)}, not {brief(found)}"
        )
    if len(found) > _MOST_PARTS.get(key, len(found)):
        raise ValueError(f"{key} has {len(found)} entries, and {_MOST_PARTS[key]} are the most")
    return found


def _number(value: Any, key: str, least: int = 0) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,9}\s*", value):
        value = int(value)
    if type(value) not in (int, float) or not least <= value <= LARGEST or value % 1:
        raise ValueError(f"{key} must be a number from {least} to {LARGEST}, not {brief(value)}")
    return int(value)


def _text(value: object) -> str:
    return json_file.showable(value if isinstance(value, str) else brief(value))


def _cpus(text: object, key: str) -> Cpus:
    if not isinstance(text, str):
        raise ValueError(f'{key} must be a CPU list such as "0-7", not {brief(text)}')
    return tuple(sorted(parse_ranges(text, key, _MOST_CPUS - 1))) if text.strip() else ()


def _cpu_lists(data: Mapping[str, Any], key: str) -> list[Cpus]:
    """Lists that have no CPU in common, which also bounds their size."""
    lists, seen = [], set[int]()
    for text in _list(data, key):
        if cpus := _cpus(text, key):
            _check_once(cpus, key, seen)
            lists.append(cpus)
    return lists


def _regular_cores(cpus: Iterable[int], threads: int, offset: int) -> list[Cpus]:
    """Cores whose threads lie `offset` apart, in blocks of `threads * offset` CPU numbers."""
    if threads < 2 or offset < 1:
        return [(cpu,) for cpu in sorted(cpus)]
    cores: dict[tuple[int, int], list[int]] = {}
    for cpu in sorted(cpus):
        cores.setdefault((cpu // (threads * offset), cpu % offset), []).append(cpu)
    return [tuple(core) for core in cores.values()]


def _check_once(numbers: Iterable[int], key: str, seen: set[int] | None = None) -> None:
    seen = set() if seen is None else seen
    for number in numbers:
        if number in seen:
            raise ValueError(f"{key} has {number} twice")
        seen.add(number)
