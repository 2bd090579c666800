def test_input_asks_once_for_all_ranks(kernel):
    cell = kernel.begin("%%distributed\nprint(input('Name? '), input('Name? '))")
    assert [kernel.answer("a"), kernel.answer("b")] == ["Name? "] * 2
    assert kernel.finish(cell).stdout == "[ranks 0-2] a b\n"


def test_input_fails_clearly_when_nobody_can_answer(kernel):
    cell = kernel.finish(kernel.begin("%%distributed\ninput()", allow_stdin=False))
    assert "Nobody can be asked" in cell.error


def test_an_interrupt_at_a_prompt_ends_the_cell(kernel):
    for code in ("input()", "breakpoint(); pass"):
        cell = kernel.begin(f"%%distributed\n{code}")
        kernel.answer(None)
        kernel.interrupt()
        assert "Interrupted" in kernel.finish(cell).error
    assert kernel.run("%%distributed\nworld_size").text == "[ranks 0-2] 3\n"


def test_one_rank_is_debugged_while_the_others_wait_in_a_collective(kernel):
    cell = kernel.begin(
        "%%distributed\n"
        "x = torch.ones(1)\n"
        "if rank == 1: breakpoint()\n"
        "dist.all_reduce(x)\n"
        "print(x.item())"
    )
    assert kernel.answer("!import time; time.sleep(3); x += 10") == "[rank 1] (Pdb) "
    for command in ("p ('seen', x)", "where", "next", "continue"):
        kernel.answer(command)
    assert kernel.finish(cell).status == "ok", cell.text
    assert "('seen', tensor([11.]))" in cell.stdout
    assert "[ranks 0-2] 13.0" in cell.stdout
    assert "interactiveshell" not in cell.stdout


def test_ranks_take_turns_in_the_debugger_and_may_step_over_a_collective(kernel):
    cell = kernel.begin(
        "%%distributed\ndef f():\n    breakpoint()\n    dist.barrier()\n    pass\nf()"
    )
    stops = []
    for _ in range(9):
        stops.append(kernel.answer(None))
        kernel.client.input(["p rank", "next", "continue"][stops.count(stops[-1]) - 1])
    assert kernel.finish(cell).status == "ok", cell.text
    assert set(stops) == {f"[rank {rank}] (Pdb) " for rank in range(3)}


def test_debug_is_the_post_mortem_of_the_root_error(kernel):
    assert "no error to debug" in kernel.fail("%nbdist debug").error
    kernel.fail("%%distributed\ndef f(inner): return 1 / (2 - rank)\nf(40 + rank)\ndist.barrier()")
    cell = kernel.begin("%nbdist debug")
    assert kernel.answer("p inner") == "[rank 2] (Pdb) "
    kernel.answer("quit")
    assert kernel.finish(cell).status == "ok", cell.text
    assert "42\n" in cell.stdout


def test_a_timeout_takes_a_prompt_down(kernel):
    cell = kernel.begin("%%distributed --timeout 5\ninput()")
    kernel.answer(None)
    assert "Timed out" in kernel.finish(cell).error
