def test_the_magics_take_python_as_typed_and_give_their_result(kernel):
    kernel.run("x, chosen, mode = 'of the kernel', '0,2', 'off'")
    kernel.run("%%distributed\nx = rank\nsome_weights = torch.ones(2)")
    shown = kernel.run(r"""%nbdist show {x}, "$x  #\"", - -x --ranks $chosen  # why""")
    assert "({2}, '$x  #\"', 2)" in shown.text and "rank 1" not in shown.text
    assert {"text/plain", "text/html"} <= set(shown.outputs[-1]["data"])
    assigned = kernel.run("y = %nbdist peek --ranks 1 -x\nprint(y.summaries[1].text)")
    assert assigned.text.strip() == "-1"
    assert "is a statement" in kernel.fail("%nbdist show x = 1").error
    assert "Did you mean --ranks" in kernel.fail("%nbdist show x --rank 0").error
    assert "Only cells" in kernel.run("def f(how):\n    %nbdist auto $how\nf(mode)").text

    line = "%nbdist show len(some_w"
    reply = kernel.client.complete(line, reply=True, timeout=60)["content"]
    assert line[: reply["cursor_start"]] + reply["matches"][0] == f"{line}eights"
