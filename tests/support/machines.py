"""Machines for tests: the real ones in topologies/, made-up ones, and their /sys trees."""

import json
from pathlib import Path

from nbdist.hardware.machine_file import from_json, load_machine
from nbdist.text.ranges import format_ranges

FOLDER = Path(__file__).parents[1] / "topologies"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))


def path_of(name):
    return FOLDER / f"{name}.json"


def real(name):
    return load_machine(path_of(name))


def raw(name):
    return json.loads(path_of(name).read_text())


def made_up(nodes, gpus=(), **keys):
    """`nodes` are CPU lists. A GPU is the id of its node, or the list of its local CPUs."""
    return from_json(
        {
            "name": "box",
            "numa": [
                {"id": id, "cpus": cpus, "distances": keys.get("distances", {}).get(id)}
                for id, cpus in enumerate(nodes)
            ],
            "gpus": [{"numa": g} if isinstance(g, int) else {"cpus": g} for g in gpus],
            **keys,
        }
    )


def write(root, path, text=""):
    file = root / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"{text}\n")


def address(gpu):
    return gpu.pci or f"0000:{0x10 + gpu.index:02x}:00.0"


def write_sysfs(root, machine):
    """What Linux shows of the machine under /sys and /dev."""
    cpus = "sys/devices/system/cpu"
    write(root, f"{cpus}/online", format_ranges(machine.cpus))
    for core in machine.cores:
        for cpu in core:
            write(root, f"{cpus}/cpu{cpu}/topology/thread_siblings_list", format_ranges(core))
    for cache in machine.l3:
        for cpu in cache:
            write(root, f"{cpus}/cpu{cpu}/cache/index2/level", 2)
            write(root, f"{cpus}/cpu{cpu}/cache/index2/shared_cpu_list", cpu)
            write(root, f"{cpus}/cpu{cpu}/cache/index3/level", 3)
            write(root, f"{cpus}/cpu{cpu}/cache/index3/shared_cpu_list", format_ranges(cache))
    for node in machine.numa:
        folder = f"sys/devices/system/node/node{node.id}"
        write(root, f"{folder}/cpulist", format_ranges(node.cpus))
        write(root, f"{folder}/distance", " ".join(map(str, node.distances)))
    kfd = "sys/class/kfd/kfd/topology/nodes"
    for gpu in machine.gpus:
        write(root, f"sys/bus/pci/devices/{address(gpu)}/numa_node", gpu.numa)
        write(root, f"sys/bus/pci/devices/{address(gpu)}/local_cpulist", format_ranges(gpu.cpus))
        if gpu.vendor == "nvidia":
            write(root, "dev/nvidiactl")
            continue
        domain, bus, _ = address(gpu).split(":")
        write(root, f"{kfd}/0/properties", "cpu_cores_count 32\nsimd_count 0")
        write(root, f"dev/dri/renderD{128 + gpu.index}")
        write(
            root,
            f"{kfd}/{4 + gpu.index}/properties",
            f"cpu_cores_count 0\nsimd_count 440\nlocation_id {int(bus, 16) << 8}\n"
            f"domain {int(domain, 16)}\ndrm_render_minor {128 + gpu.index}\n"
            f"unique_id {0xABC0 + gpu.index}",
        )
