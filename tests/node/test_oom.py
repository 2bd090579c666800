import asyncio

from nbdist.node.oom import OomWatch


def test_each_kill_that_the_kernel_counts_explains_one_sigkill(tmp_path):
    counters = tmp_path / "vmstat"

    async def deaths():
        counters.write_text("pgfault 9\noom_kill 4\nnuma_hit 1\n")
        watch = OomWatch(counters)
        before = watch.killed(-9)
        counters.write_text("pgfault 9\noom_kill 5\nnuma_hit 1\n")
        return before, watch.killed(-11), watch.killed(-9), watch.killed(-9)

    assert asyncio.run(deaths()) == (False, False, True, False)
