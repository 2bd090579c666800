"""Which agents may join, and which of them make up a node. Pure."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from nbdist.options import json_file
from nbdist.options.nodes import NodeCount
from nbdist.protocol.handshake import Handshake
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.version import __version__

T = TypeVar("T")


def read_handshake(message: Mapping[str, Any]) -> Handshake:
    """Raises ValueError, with the cause of the refusal."""
    # Versions come first, since another one may word the rest otherwise.
    for key, what in (("version", "it runs"), ("ticket_version", "its join file is from")):
        if message.get(key, __version__) != __version__:
            raise ValueError(
                f"{what} nbdist {message[key]}, and the notebook has version {__version__}.\n"
                "Install the same version on both."
            )
    try:
        handshake: Handshake = json_file.decode(Handshake, message, str)
        for address in handshake.addresses:
            ipaddress.ip_address(address.ip)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"its handshake is malformed: {error}.\nInstall the same nbdist on both machines."
        ) from None
    return handshake


def refusal(
    handshake: Handshake,
    others: Sequence[Handshake],
    cluster: str,
    size: NodeCount | None,
    static: bool,
) -> str:
    """Why this agent cannot join those that are in, or nothing."""
    if handshake.cluster != cluster:
        return (
            f"it asks for the cluster {handshake.cluster}, and this one is {cluster}.\n"
            "Check --rdzv-id, and that this is the right join file."
        )
    if task := handshake.task:
        for other in others:
            if other.task and (other.task.launch, other.task.rank) == (task.launch, task.rank):
                return (
                    f"rank {task.rank} of {task.launcher} has already joined, from {other.host}.\n"
                    "Run one launch at a time."
                )
        return ""
    if handshake.place is None:
        if static and size and size.most > 1:
            return (
                "with --rdzv-backend static node ranks are fixed, and it gave none.\n"
                "Add --node-rank K, or start the cluster with --rdzv-backend c10d."
            )
        return ""
    for other in others:
        if other.place == handshake.place:
            return (
                f"node rank {other.place} is already taken, by {other.host} (pid {other.pid}).\n"
                "Give each node its own --node-rank."
            )
    most = size.most if size else 1
    if handshake.place >= most:
        return (
            f"it asks for node rank {handshake.place}, but the cluster's go up to {most - 1}.\n"
            "Node ranks count from 0, up to one less than --nnodes."
        )
    return ""


def nodes_of_launch(tasks: Mapping[T, Handshake]) -> list[list[T]]:
    """A launcher's processes by the host that they share, once all of them have come."""
    ranks = {key: each.task.rank for key, each in tasks.items() if each.task}
    if any(each.task and each.task.size > len(tasks) for each in tasks.values()):
        return []
    hosts: dict[object, list[T]] = {}
    for key in sorted(ranks, key=ranks.__getitem__):
        hosts.setdefault(tasks[key].machine, []).append(key)
    return list(hosts.values())


def in_order(places: Mapping[T, int | None]) -> list[T]:
    """Those with a place stand there as far as possible; the rest fill the gaps as they came."""
    placed = sorted(
        (key for key in places if places[key] is not None), key=lambda k: places[k] or 0
    )
    rest = [key for key in places if places[key] is None]
    order: list[T] = []
    while placed or rest:
        due = placed and (not rest or (places[placed[0]] or 0) <= len(order))
        order.append((placed if due else rest).pop(0))
    return order


def describe_arrivals(
    handshakes: Sequence[Handshake], expected: Mapping[int, str], least: int
) -> str:
    """Who has come and who is missing."""
    ranks_of: dict[str, list[int]] = {}
    launches: dict[tuple[str, str, int], set[int]] = {}
    came = []
    for handshake in handshakes:
        if task := handshake.task:
            ranks_of.setdefault(handshake.host, []).append(task.rank)
            launches.setdefault((task.launcher, task.launch, task.size), set()).add(task.rank)
        elif handshake.place is None or expected:
            came.append(handshake.host)
        else:
            came.append(f"{handshake.host} (node rank {handshake.place})")
    came += [f"{host} ({name_ranks(ranks)})" for host, ranks in ranks_of.items()]

    places = {handshake.place for handshake in handshakes}
    missing = [host for place, host in expected.items() if place not in places]
    for (launcher, _, size), ranks in launches.items():
        if absent := set(range(size)) - ranks:
            missing.append(f"{name_ranks(absent)} of {launcher}")
    if not missing and (lacking := least - len(came)) > 0:
        free = [place for place in range(least) if place not in places]
        named = handshakes and None not in places and not expected
        missing = [f"node rank {format_ranges(free)}" if named else f"{lacking} of {least} nodes"]
    text = f"Arrived: {', '.join(came) or 'none'}"
    return f"{text}. Missing: {', '.join(missing)}" if missing else text
