def test_a_hidden_nan_is_not_folded_away_and_diff_finds_it(kernel):
    cell = kernel.run("%%distributed\nx = torch.ones(3000)\nif rank == 1: x[1500] = torch.nan\nx")
    assert "[ranks 0,2] tensor(" in cell.text and "[rank 1] tensor(" in cell.text
    assert "[ranks 0-2] The values print alike but differ, with NaN on rank 1." in cell.text
    assert "At [1500] it is NaN on rank 1 and 1 on ranks 0,2." in kernel.run("%nbdist diff x").text
    assert "is equal on ranks 0-2" in kernel.run("%nbdist diff x.nan_to_num(1.1) --atol 0.2").text
