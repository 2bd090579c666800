"""Cancels an agent's Slurm job, when the head that would have done so is gone."""

import asyncio
import os
import subprocess

from nbdist.protocol.agent_config import STEP_NAME

_LOOKS, _LOOK_SECONDS = 20, 3.0


async def cancel() -> None:
    await _slurm("scancel", os.environ["SLURM_JOB_ID"])


async def cancel_once_alone() -> None:
    """Other nodes may still reach the head, and hold variables. If they too have lost it, all
    leave but the one with the first step, which then finds itself alone."""
    job, own = os.environ["SLURM_JOB_ID"], int(os.environ["SLURM_STEP_ID"])
    for _ in range(_LOOKS):
        listed = await _slurm("squeue", "--noheader", "--steps", f"--jobs={job}", "--format=%i %j")
        rows = (line.partition(".")[2].partition(" ") for line in listed.splitlines())
        steps = [int(step) for step, _, name in rows if name == STEP_NAME]
        if steps == [own]:
            return await cancel()
        if min(steps, default=own) < own:
            return None
        await asyncio.sleep(_LOOK_SECONDS)


async def _slurm(*command: str) -> str:
    try:
        done = await asyncio.to_thread(
            subprocess.run, command, stdout=subprocess.PIPE, text=True, timeout=5
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        print(f"Could not cancel the job: {error}", flush=True)
        return ""
    return str(done.stdout)
