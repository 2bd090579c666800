"""The rules of the plan, on generated machines."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nbdist.hardware.machine_file import from_json, to_json
from nbdist.placement.machine import Gpu, Machine, NumaNode
from nbdist.placement.plan import PlacementRequest, plan

binds = st.sampled_from(["auto", "local"])
examples = settings(max_examples=150, deadline=None)


@st.composite
def machines(draw, min_gpus=1):
    sizes = draw(st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
    threads = draw(st.sampled_from([1, 2, 4]))
    numbers = iter(draw(st.permutations(range(sum(sizes) * threads))))
    rows = [[tuple(sorted(next(numbers) for _ in range(threads))) for _ in range(n)] for n in sizes]
    cores = [core for row in rows for core in row]

    def flat(some):
        return tuple(sorted(cpu for core in some for cpu in core))

    far = st.lists(st.sampled_from([12, 20, 32]), min_size=len(rows), max_size=len(rows))
    known = draw(st.booleans())
    numa = [NumaNode(2 * i, flat(r), tuple(draw(far)) if known else ()) for i, r in enumerate(rows)]
    gpus = []
    for index in range(draw(st.integers(min_gpus, 6))):
        node = draw(st.sampled_from(numa))
        first = draw(st.integers(0, len(cores) - 1))
        stretch = flat(cores[first : draw(st.integers(first + 1, len(cores)))])
        places = [(node.id, node.cpus), (node.id, node.cpus), (-1, ()), (-1, stretch)]
        gpus.append(Gpu(index, "nvidia", None, *draw(st.sampled_from(places))))
    width = draw(st.integers(0, 4))
    l3 = [flat(r[i : i + width]) for r in rows for i in range(0, len(r), width)] if width else []
    allowed = draw(st.just(flat(cores)) | st.sets(st.sampled_from(flat(cores)), min_size=1))
    return Machine(
        "box", tuple(numa), tuple(sorted(cores)), tuple(sorted(allowed)), tuple(gpus), l3=tuple(l3)
    )


def usable(machine, cpus):
    return set(machine.cores_of(set(cpus) & set(machine.allowed_cpus)))


def local(machine, gpu):
    return usable(machine, machine.local_cpus(gpu))


def worst_off(machine):
    """The most local cores that every GPU can have at once, by Hall's theorem."""
    return min(
        len(set().union(*(local(machine, gpu) for gpu in some))) // len(some)
        for size in range(1, len(machine.gpus) + 1)
        for some in combinations(machine.gpus, size)
    )


def cores_by_rank(machine, **request):
    return [
        usable(machine, placement.cpus)
        for placement in plan(machine, PlacementRequest(**request)).placements
    ]


@examples
@given(machines(min_gpus=0), binds, st.data())
def test_ranks_get_allowed_cores_and_share_them_only_when_they_must(machine, bind, data):
    if machine.gpus:
        places = st.sampled_from(range(len(machine.gpus)))
        request = PlacementRequest(gpus=tuple(data.draw(st.lists(places, min_size=1, unique=True))))
    else:
        request = PlacementRequest(nproc=data.draw(st.integers(1, 12)))
    result = plan(machine, replace(request, bind=bind))
    assert all(
        placement.cpus and set(placement.cpus) <= set(machine.allowed_cpus)
        for placement in result.placements
    )
    users = Counter(
        core for placement in result.placements for core in machine.cores_of(placement.cpus)
    )
    cores = usable(machine, machine.cpus)
    if len(cores) >= len(result.placements):
        assert set(users.values()) == {1}
        taken = {cpu for placement in result.placements for cpu in placement.cpus}
        assert taken == {cpu for core in users for cpu in core} & set(machine.allowed_cpus)
    else:
        assert set(users) == cores
        assert max(users.values()) - min(users.values()) <= 1
        assert any("ranks share" in line for line in result.warnings + result.notes)


@examples
@given(machines())
def test_local_shares_are_local_and_as_even_as_any_could_be(machine):
    assume(worst_off(machine))
    shares = cores_by_rank(machine, bind="local")
    assert min(map(len, shares)) == worst_off(machine)
    assert set().union(*shares) == set().union(*(local(machine, gpu) for gpu in machine.gpus))
    for gpu, share in zip(machine.gpus, shares, strict=True):
        assert share <= local(machine, gpu)
        assert all(len(other) <= len(share) + 1 for other in shares if other & local(machine, gpu))
    warnings = plan(machine, PlacementRequest(bind="local")).warnings
    assert all("its NUMA node has no CPUs" in warning for warning in warnings)


@examples
@given(machines())
def test_auto_is_local_plus_an_equal_part_of_the_rest(machine):
    assume(worst_off(machine))
    pairs = list(zip(cores_by_rank(machine, bind="local"), cores_by_rank(machine), strict=True))
    assert all(near <= share for near, share in pairs)
    extra = [len(share - near) for near, share in pairs]
    assert max(extra) - min(extra) <= 1
    for (one, (_, a)), (other, (_, b)) in combinations(zip(machine.gpus, pairs, strict=True), 2):
        if (one.numa, one.cpus) == (other.numa, other.cpus):
            assert abs(len(a) - len(b)) <= 1


@examples
@given(machines(min_gpus=0))
def test_auto_leaves_no_core_idle(machine):
    assert set().union(*cores_by_rank(machine)) == usable(machine, machine.cpus)


@examples
@given(machines())
def test_without_local_cores_for_all_shares_are_equal_and_there_is_a_warning(machine):
    assume(not worst_off(machine))
    sizes = [len(share) for share in cores_by_rank(machine)]
    assert max(sizes) - min(sizes) <= 1
    assert plan(machine, PlacementRequest()).warnings


@examples
@given(machines(), binds, st.data())
def test_a_gpu_keeps_its_cores_whichever_others_are_chosen(machine, bind, data):
    assume(worst_off(machine))
    places = st.sampled_from(range(len(machine.gpus)))
    chosen = tuple(data.draw(st.lists(places, min_size=1, unique=True)))
    whole = cores_by_rank(machine, bind=bind)
    expected = [whole[gpu] for gpu in chosen]
    assert cores_by_rank(machine, bind=bind, gpus=chosen) == expected
    assert cores_by_rank(replace(machine, visible=chosen), bind=bind) == expected


@examples
@given(machines(min_gpus=0))
def test_a_saved_machine_reads_back_the_same(machine):
    assert from_json(to_json(machine)) == machine
