import tiers


def test_every_real_pass_exists(pytestconfig):
    collected = pytestconfig.stash[tiers.COLLECTED]
    for file, names in tiers.REAL_PASSES.items():
        for name in names:
            function = name.partition("[")[0]
            assert f"def {function}(" in (tiers.TESTS / file).read_text(), (
                "mend tests/support/tiers.py"
            )
            cases = [case for *where, case in collected if where == [file, function]]
            assert name == function or name in cases or not cases, "mend tests/support/tiers.py"
