import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbdist.output import fingerprint
from nbdist.output.events import Display, Text
from nbdist.output.folding import Gap, LiveFold, fold, fold_bounded, items_of, labelled
from nbdist.output.transcript import Line, Output, Transcript


def lines(texts):
    return tuple(Line("stdout", text) for text in texts)


def shown(folded):
    return "".join(labelled(each, "logs") for each in folded).splitlines()


def own(folded, rank):
    return tuple(each.item for each in folded if rank in each.ranks)


by_rank = st.dictionaries(st.integers(0, 9), st.lists(st.sampled_from("abcde")).map(lines))


def test_shared_lines_are_shown_once_and_the_rest_in_rank_order():
    folded = fold({rank: lines(["start", f"I am {rank % 2}", "end"]) for rank in (3, 1, 0, 2)})
    assert shown(folded) == [
        "[ranks 0-3] start",
        "[ranks 0,2] I am 0",
        "[ranks 1,3] I am 1",
        "[ranks 0-3] end",
    ]


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(by_rank)
def test_each_ranks_own_lines_can_be_read_from_the_fold(said):
    folded = fold(said)
    assert {rank: own(folded, rank) for rank in said} == said


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(by_rank, st.randoms())
def test_the_fold_does_not_depend_on_the_order_in_which_ranks_arrive(said, random):
    assert fold(dict(random.sample(list(said.items()), len(said)))) == fold(said)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.sampled_from("abc")), st.integers(1, 8), st.randoms())
def test_lines_that_all_ranks_print_are_folded_whatever_each_adds(shared, ranks, random):
    said = {}
    for rank in range(ranks):
        texts = list(shared)
        texts.insert(random.randint(0, len(texts)), f"rank {rank}")
        said[rank] = lines(texts)
    assert len(fold(said)) == len(shared) + ranks


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.integers(0, 9), st.integers(0, 2), st.integers(1, 9), st.integers(1, 9))
def test_shortening_accounts_for_every_line(head, left_out, tail, most):
    whole = lines(map(str, range(head + left_out + tail)))
    read = []
    for item in items_of(Output(whole[:head], left_out, whole[head + left_out :]), most):
        read += whole[len(read) :][: item.lines] if isinstance(item, Gap) else [item]
    assert tuple(read) == whole


@pytest.mark.parametrize(("ranks", "count", "width"), [(8, 999, 99), (200, 99, 20), (64, 2, 19000)])
def test_the_record_fits_the_servers_rate_limit(ranks, count, width):
    outputs = {
        rank: Output(lines(f"{rank} {number} ".ljust(width, "█") for number in range(count)))
        for rank in range(ranks)
    }
    folded = fold_bounded(outputs)
    assert len("\n".join(shown(folded)).encode()) < 1_500_000
    for rank in (0, ranks - 1):
        assert own(folded, rank)[0].text.startswith(f"{rank} 0 ")
        assert own(folded, rank)[-1].text.startswith(f"{rank} {count - 1} ")


def test_the_record_has_a_bounded_number_of_pictures():
    outputs = {}
    for rank in range(8):
        transcript = Transcript(8)
        for number in range(900):
            transcript.add(Display({"text/plain": "", "text/html": f"{rank} {number}"}))
        outputs[rank] = transcript.output()
    assert 300 < len(fold_bounded(outputs)) < 700


def test_live_output_ends_with_the_newest_lines_and_the_progress_bars():
    live = LiveFold()
    bar = Output(unfinished=lines(["50%"]))
    live.update({0: bar, 1: Output(), 2: Output(lines("abc"))}, now=0)
    live.update({0: bar, 1: Output(lines(["late"])), 2: Output(lines("abc"))}, now=5)
    assert [row.item.text for row in live.rows] == ["a", "b", "c", "late", "50%"]


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["a\n", "b\n", "\rc"])))))
def test_live_output_keeps_each_ranks_order(looks):
    live, transcripts = LiveFold(), [Transcript() for _ in range(4)]
    for number, look in enumerate(looks):
        for rank, text in look:
            transcripts[rank].add(Text("stdout", text))
        outputs = {rank: each.output() for rank, each in enumerate(transcripts)}
        live.update(outputs, now=number / 2)
        for rank, output in outputs.items():
            assert own(live.rows, rank) == output.entries


def test_a_live_view_repeats_a_text_only_so_often_for_values_that_differ():
    def output(rank):
        transcript = Transcript(64)
        transcript.add(Display({"text/plain": "x"}, {fingerprint.KEY: [[[0, rank]], 0, 0, 0]}))
        transcript.add(Display({"text/plain": "y"}, {fingerprint.KEY: "a cell's own"}))
        return transcript.output()

    live = LiveFold()
    live.update({rank: output(rank) for rank in range(64)}, 0.0)
    *repeats, line, folded = (labelled(row, "") for row in live.rows)
    assert repeats == [f"[rank {rank}] x\n" for rank in range(8)]
    assert line.startswith("[ranks 0-63] The values print alike but differ.")
    assert line.endswith("8 of 64 are shown.\n") and folded == "[ranks 0-63] y\n"
