"""Where a traced loop is stopped. No torch is needed, so any Python can run these."""

import contextlib
import sys

import pytest

from nbdist.rank.recovery import loops


class Optimizer:
    def step(self):
        pass


class Run:
    """Stops as a rank does, after the third step."""

    def __init__(self):
        self.log, self.backward_site, self.lasting = [], (), 0

    def frames(self):
        frame, found = sys._getframe(2), []
        while frame:
            found.insert(0, frame)
            frame = frame.f_back
        return [each for each in found if each.f_code.co_filename == "<cell>"]

    def backward(self):
        self.log.append("b")
        self.backward_site = loops.site_of(self.frames())

    def step(self, counts=True):
        self.log.append("s" if counts else "o")
        frames = self.frames()
        self.lasting = max(self.lasting, loops.count_lasting(frames))
        if self.log.count("s") >= 3:
            loop = loops.training_loop(loops.site_of(frames), self.backward_site, self.lasting)
            loops.call_at_head(loop, frames, self.stop)

    def stop(self):
        raise KeyboardInterrupt

    def draw(self):
        self.log.append("d")
        assert len(self.log) < 99
        return True


# Each with what one whole turn does: d draws a batch, b is backward, s and o step, e ends it.
LOOPS = {
    "for": ("for _ in iter(draw, False):\n backward()\n step()\n end()", "dbse"),
    "while": ("while draw():\n backward()\n step()\n end()", "dbse"),
    "one line": ("while True: draw(); backward(); step(); end()", "dbse"),
    "continue": (
        "while draw():\n backward(); step()\n if end() is None: continue\n 1 / 0",
        "dbse",
    ),
    "accumulation": (
        "while draw():\n for _ in range(2):\n  backward()\n step()\n end()",
        "dbbse",
    ),
    "over optimizers": (
        "while draw():\n backward()\n for first in (True, False):\n  step(first)\n end()",
        "dbsoe",
    ),
    "a later inner loop": (
        "while draw():\n backward(); step()\n for _ in range(2):\n  end()",
        "dbsee",
    ),
    "handlers in a function": (
        "def turn():\n with context():\n  draw()\n try: int('')\n except ValueError as e: pass\n"
        " backward()\n step()\nwhile True:\n turn()\n end()",
        "dbse",
    ),
    "ends in a with": ("while draw():\n backward()\n with context():\n  step()\n  end()", "dbse"),
    "ends in a try": (
        "for _ in iter(draw, False):\n try: backward(); step(); end()\n except OSError: pass",
        "dbse",
    ),
    "one step for each call": (
        "def turn():\n for part in range(2):\n  backward()\n  if part: step()\n"
        "while draw():\n turn()\n end()",
        "dbbse",
    ),
    "left by a break": (
        "def turns(n):\n while draw():\n  backward(); step(); end(); n -= 1\n  if not n: break\n"
        "while True: turns(3)",
        "dbse",
    ),
    "epochs": (
        "def epoch():\n for _ in range(2):\n  draw(); backward(); step()\n  end()\n"
        "for _ in range(9):\n epoch()",
        "dbse",
    ),
    "a generator": (
        "def turns():\n while draw():\n  backward(); step()\n  yield\nfor _ in turns():\n end()",
        "dbse",
    ),
    "a comprehension": ("[(backward(), step(), end()) for _ in iter(draw, False)]", "dbse"),
}


@pytest.mark.parametrize("code, turn", LOOPS.values(), ids=LOOPS)
def test_a_loop_stops_after_a_whole_turn_and_before_it_draws_again(code, turn):
    run, before = Run(), sys.gettrace()
    names = {"draw": run.draw, "backward": run.backward, "step": run.step}
    names |= {"end": lambda: run.log.append("e"), "context": contextlib.nullcontext}
    try:
        with pytest.raises(KeyboardInterrupt):
            exec(compile(code, "<cell>", "exec"), names)
    finally:
        sys.settrace(before)
    assert "".join(run.log) == turn * 3


@pytest.mark.parametrize(
    "code, expected",
    [
        ("for _ in [1]:\n look()\n optimizer.step()", True),
        ("for _ in [1]:\n look()\n for each in [*both]: each.step()", True),
        ("def turn(o): o.step()\nfor _ in [1]:\n look()\n turn(optimizer)", True),
        (
            "class Trainer:\n def turn(self): look(); self.o.step()\n"
            "trainer = Trainer(); trainer.o = optimizer\nfor _ in [1]: trainer.turn()",
            True,
        ),
        (
            "def make(o): return lambda: o.step()\nf = make(optimizer)\nfor _ in [1]: look(); f()",
            True,
        ),
        ("for step in [1]:\n look()\n print(step, optimizer)", False),
        ("class Game:\n step = int\nfor _ in [1]:\n look()\n Game.step()", False),
        ("for _ in [1]:\n look()\noptimizer.step()", False),
    ],
)
def test_a_loop_is_known_to_train_before_its_first_step(code, expected):
    found = []

    def look():
        frames = Run.frames(None)
        around = loops.around(loops.site_of(frames))
        found.append(any(loops.will_step(each, frames[each.depth], Optimizer) for each in around))

    names = {"look": look, "optimizer": Optimizer(), "both": [Optimizer(), Optimizer()]}
    exec(compile(code, "<cell>", "exec"), names)
    assert found == [expected]
