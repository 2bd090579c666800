"""How nbdist grows with the ranks: real ones up to 80, and simulated ones up to 1,024.

    python benchmarks/scale.py [real|simulated]

The simulation runs the real head code and the real folding in one process. Only the agents and
ranks are made up, and answer at once, so it gives the CPU time of the head and the kernel.
"""

from __future__ import annotations

import asyncio
import pickle
import statistics
import sys
import tempfile
import time
from pathlib import Path

import contestants

from nbdist.head import cell
from nbdist.head.head import Head
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.operation import Operation
from nbdist.head.ownership import Ownership
from nbdist.head.ranks import Rank
from nbdist.options.cell import CellOptions
from nbdist.output.events import Text
from nbdist.output.folding import fold, items_of
from nbdist.placement.plan import RankPlacement
from nbdist.protocol import hang_state, rpc
from nbdist.protocol.events import Answer, Began
from nbdist.protocol.handshake import Handshake
from nbdist.protocol.replicas import Marks
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.api import on_rank

WAIT_SECONDS = 3


def real() -> None:
    print("| ranks | start (s) | empty cell (ms) | kernel (MiB) | whole tree (MiB) |")
    for ranks in (8, 16, 32, 64, 80):
        with contestants.nbdist(ranks) as running:
            empty = 1000 * statistics.median(running.time("pass") for _ in range(20))
            kernel = running.kernel.process.memory_info().rss / 2**20
            tree = contestants.pss_mib(running.processes())
            print(f"| {ranks} | {running.start_s:.1f} | {empty:.0f} | {kernel:.0f} | {tree:.0f} |")


class MadeUpRanks:
    """The cell's code is the number of lines that each prints, or "wait"."""

    def __init__(self, head: Head, count: int) -> None:
        self.head, self.count, self.own_time = head, count, 0.0
        self.loop = asyncio.get_running_loop()
        nodes = [
            AgentHandle(b"%d" % n, Handshake(f"n{n}", 0, "", "", ""), True)
            for n in range(count // 8)
        ]
        head.nodes.all, head.nodes.send = nodes, self.receive
        for number in range(count):
            rank = Rank(
                number, number, nodes[number // 8], RankPlacement(number % 8, None, 0, (0,), 1)
            )
            head.ranks.all.append(rank)
            head.ranks._by_slot[number] = rank

    def receive(self, node: AgentHandle, message) -> None:
        began = time.process_time()
        call_id, call = rpc.id_of(message.request), rpc.decode(message.request)
        for slot in message.slots:
            for delay, event in self.events(slot, call_id, call):
                self.loop.call_later(delay, self.head.ranks.on_event, slot, event)
        self.own_time += time.process_time() - began

    def events(self, rank: int, call_id: int, call):
        def answer(value):
            return Answer(rpc.encode(call_id, (value, None)))

        if call.function.endswith(":probe"):  # all but rank 0 wait in an all_reduce
            waited = (hang_state.CommOp("all_reduce", tuple(range(self.count)), "0", 1),)
            state = hang_state.RankState(
                rank, hang_state.Phase.WAITING, waited, latest=waited, begun={"0": 1}
            )
            return [(0, answer(state if rank else hang_state.RankState(0)))]
        if call.function.endswith(":mark"):
            return [(0, answer(Marks({}, frozenset())))]
        code = call.args[0].code
        lines = 0 if code == "wait" else int(code)
        text = "".join(f"rank {rank} line {line}\n" for line in range(lines))
        yielded = {
            rpc.name_of(on_rank.hangs.probe.watching): hang_state.CellCounts(),
            rpc.name_of(on_rank.recovery.safe_steps.guarding): False,
        }
        done = answer(Outcome(yielded=yielded))
        printed = [(1e-6, Text("stdout", text))] if lines else []
        return [(0, Began()), *printed, (WAIT_SECONDS if code == "wait" else 1e-3, done)]

    async def cost(self, code: str) -> tuple[float, float, float]:
        """CPU seconds in the head and in the kernel, and the cell's wall time."""
        operation, self.own_time = Operation(1), 0.0
        began, wall = time.process_time(), time.perf_counter()
        await cell.run(self.head, operation, RunRequest(code=code), CellOptions())
        operation.finish()
        sent = pickle.dumps(await operation.watch(0, 0))
        ended, wall = time.process_time(), time.perf_counter() - wall
        fold({rank: items_of(each) for rank, each in pickle.loads(sent).outputs.items()})
        return ended - began - self.own_time, time.process_time() - ended, wall


async def simulated(kept: list[Head]) -> None:
    print(
        "| ranks | empty cell, head (ms) | 100 distinct lines each, head (ms) "
        "| the same, kernel (ms) | all but one waiting, head (% of a core) |"
    )
    for count in (64, 256, 512, 1024):
        with tempfile.TemporaryDirectory() as folder:
            kept.append(Head("simulated", Path(folder), Ownership("", 0), print))
            ranks = MadeUpRanks(kept[-1], count)
            empty = min([(await ranks.cost("0"))[0] for _ in range(3)])
            head, kernel, _ = await ranks.cost("100")
            watching, _, wall = await ranks.cost("wait")
            figures = (1000 * empty, 1000 * head, 1000 * kernel, 100 * watching / wall)
            print(f"| {count} | {' | '.join(f'{each:.0f}' for each in figures)} |", flush=True)
    for head in kept:
        head.nodes.agents.server.close()


if __name__ == "__main__":
    if sys.argv[1:] != ["simulated"]:
        real()
    if sys.argv[1:] != ["real"]:
        asyncio.run(simulated([]))
