"""Merges the ranks' activities into a Profile: each operator's spread, and each rank's time."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.text.table import group_by
from nbdist.timings.tracing import intervals, stragglers
from nbdist.timings.tracing.activity import CPU, GPU, RANGE, Activity, Interval, Label
from nbdist.timings.tracing.profile import OperatorRow, Profile, RankRow
from nbdist.timings.tracing.recording import MessageChannel, Recording
from nbdist.timings.tracing.trace import Trace

_MOST_ROWS = 200  # for each device, and as many for ranges
_NOTABLE_S = 0.02

_ByRank = dict[int, list[Interval]]


def with_profile(trace: Trace, lost: Mapping[int, bool], notes: Sequence[str] = ()) -> Trace:
    """`lost` has the ranks that gave no recording, and whether each died."""
    lighter = [
        replace(each, activity=each.activity and replace(each.activity, totals={}, blocked=()))
        for each in trace.recordings
    ]
    return replace(trace, recordings=lighter, profile=_profile(trace, lost, notes))


def _profile(trace: Trace, lost: Mapping[int, bool], notes: Sequence[str]) -> Profile:
    recordings = [stragglers.buckets_deferred(each) for each in trace.recordings]
    activities = {each.rank: each.activity for each in recordings if each.activity}
    blocked = {each.rank: _placed(each, activities[each.rank].blocked) for each in recordings}
    early = _before_partners(recordings)
    stranded, blamed = _stranded(recordings, len(lost), blocked)
    # What a rank computes beside a call is no loss to it, and so nobody's fault.
    waits = [
        wait._replace(start=start, end=end)
        for wait in trace.waits
        for start, end in intervals.within([(wait.start, wait.end)], blocked[wait.rank])
    ]
    by_rank = group_by(waits, lambda wait: wait.rank)
    for rank, wait in blamed.items():
        known = [(each.start, each.end) for each in by_rank.get(rank, ())]
        excused = intervals.union(known + blocked[wait.culprit])
        pieces = intervals.outside(stranded[rank], excused)
        waits += [wait._replace(start=start, end=end) for start, end in pieces]
    caused = group_by(waits, lambda wait: wait.culprit)
    rows = []
    for recording in recordings:
        rank, activity = recording.rank, activities[recording.rank]
        waiting = intervals.within(intervals.union(early[rank] + stranded[rank]), blocked[rank])
        waiting_s = intervals.length(waiting) / activity.pace
        row = RankRow(
            rank,
            seconds=activity.seconds,
            compute_s=activity.compute_s,
            communication_s=max(0.0, activity.blocked_s - waiting_s),
            waiting_s=waiting_s,
            other_s=max(0.0, activity.seconds - activity.compute_s - activity.blocked_s),
            caused_s=intervals.length((each.start, each.end) for each in caused.get(rank, ())),
            peak_cpu_bytes=activity.memory.cpu,
            peak_gpu_bytes=activity.memory.gpu,
        )
        rows.append(row)
    covered = max(row.seconds for row in rows)
    culprits = stragglers.culprits(waits, covered, trace.clock_error_s or 0.0)
    findings = [
        *_gaps(activities, lost, trace.seconds),
        *_causes(culprits, {row.rank: row for row in rows}, stranded, activities),
    ]
    return Profile(
        seconds=max(trace.seconds, covered),
        ranks=tuple(rows),
        operators=tuple(row for device in (GPU, CPU) for row in _operators(activities, device)),
        stragglers=tuple(each.rank for each in culprits),
        findings=tuple(findings),
        notes=(*notes, *_left_out(activities), *trace.caveats),
    )


def _placed(recording: Recording, offsets: Sequence[Interval]) -> list[Interval]:
    """On the common clock."""
    began, pace = recording.began, recording.activity.pace if recording.activity else 1.0
    return [(began + start * pace, began + end * pace) for start, end in offsets]


def _before_partners(recordings: Sequence[Recording]) -> _ByRank:
    """When each rank was in a call that its last partner had yet to begin."""
    found: _ByRank = defaultdict(list)
    for present in stragglers.partners(recordings):
        last = max(span.start for _, span in present)
        for rank, span in present:
            found[rank].append((span.waits_from, min(span.end, last)))
    return found


def _stranded(
    recordings: Sequence[Recording], lost: int, blocked: _ByRank
) -> tuple[_ByRank, dict[int, stragglers.Wait]]:
    """When each rank waited in vain, as in a hang, and for whom if that can be told."""
    begun: dict[MessageChannel, dict[int, int]] = defaultdict(dict)
    for recording in recordings:
        for channel, posts in recording.posts.items():
            if channel.src is None:  # of collectives
                begun[channel][recording.rank] = posts.begun
    behind: dict[MessageChannel, tuple[int, int | None]] = {}  # the fewest begun, and by whom
    members = {c: posts.members for each in recordings for c, posts in each.posts.items()}
    for channel, counts in begun.items():
        if members[channel] == len(recordings) + lost:  # so those that made no call are known
            counts = {each.rank: counts.get(each.rank, 0) for each in recordings}
        is_absent = members[channel] - len(counts) > lost
        behind[channel] = (0, None) if is_absent else min((n, rank) for rank, n in counts.items())
    stranded: _ByRank = {}
    blamed: dict[int, stragglers.Wait] = {}
    for recording in recordings:
        rank, activity = recording.rank, recording.activity
        found = _placed(recording, activity.failed_waits if activity else ())
        for span in recording.spans:
            if span.channel in behind and span.number > behind[span.channel][0]:
                found.append((span.waits_from, span.end))
                if (culprit := behind[span.channel][1]) is not None:
                    blamed.setdefault(
                        rank, stragglers.Wait(rank, culprit, 0, 0, span.origin, False)
                    )
        stranded[rank] = intervals.within(intervals.union(found), blocked[rank])
    return stranded, blamed


def _operators(activities: Mapping[int, Activity], device: str) -> Iterator[OperatorRow]:
    """A rank that never ran one counts as zero, unless its totals may have left that one out."""
    measured = {rank: each for rank, each in activities.items() if device in each.totals}
    if device == CPU:
        measured = {rank: each for rank, each in activities.items() if each.seconds}
    highest: dict[Label, float] = defaultdict(float)
    for activity in measured.values():
        for label, total in activity.totals.get(device, {}).items():
            highest[label] = max(highest[label], total.seconds)
    ranked = sorted(highest, key=lambda label: -highest[label])
    for labels in group_by(ranked, lambda label: label.kind == RANGE).values():
        for label in labels[:_MOST_ROWS]:
            totals = {
                rank: own.get(label, (0, 0.0))
                for rank, each in measured.items()
                if label in (own := each.totals.get(device, {})) or each.has_all_totals
            }
            times = {rank: seconds for rank, (_, seconds) in totals.items()}
            low, high = (pick(times, key=times.__getitem__) for pick in (min, max))
            yield OperatorRow(
                *label,
                device,
                calls=totals[high][0],
                lowest_s=times[low],
                lowest_rank=low,
                median_s=statistics.median(times.values()),
                highest_s=times[high],
                highest_rank=high,
            )


def _gaps(
    activities: Mapping[int, Activity], lost: Mapping[int, bool], seconds: float
) -> Iterator[str]:
    for died, ranks in group_by(lost, lost.__getitem__).items():
        yield (
            f"The profile lacks {name_ranks(ranks)}, which {'died' if died else 'gave none'}. "
            "Waiting for a missing rank may count as communication."
        )
    for limit, ranks in group_by(activities, lambda rank: activities[rank].limit).items():
        if not limit:
            continue
        times = [activities[rank].seconds for rank in ranks]
        part = " to ".join(dict.fromkeys(map(units.duration, (min(times), max(times)))))
        covers = f"only the first {part} of {units.duration(seconds)}" if any(times) else "nothing"
        yield f"On {name_ranks(ranks)} the profile covers {covers}: {limit}."
    if blind := [rank for rank, each in activities.items() if each.lacks_gpu_time and each.seconds]:
        yield (
            f"GPU time was not measured on {name_ranks(blind)}: the profiler saw no kernel. Either "
            "none ran, or CUPTI is missing or not permitted. Compute and the operators' times "
            "there are the CPU's, which only launches kernels."
        )


def _causes(
    culprits: Sequence[stragglers.Straggler],
    rows: Mapping[int, RankRow],
    stranded: _ByRank,
    activities: Mapping[int, Activity],
) -> Iterator[str]:
    alone = {r: s for r, own in stranded.items() if (s := intervals.length(own)) > _NOTABLE_S}
    if alone:
        yield (
            f"In calls that failed, or that a peer never began, {name_ranks(alone)} waited "
            f"{'up to ' * (len(alone) > 1)}{units.duration(max(alone.values()))}."
        )
    if not culprits and (alone or sum(row.seconds > 0 for row in rows.values()) < 2):
        return
    finding = stragglers.describe(culprits)
    if len(culprits) == 1 and not activities[culprits[0].rank].lacks_gpu_time:
        own, peers = rows[culprits[0].rank], [rows[rank] for rank in culprits[0].waits_s]
        doings = {"computing": "compute_s", "on Python, sleep, loading data or the like": "other_s"}
        times = {
            doing: (getattr(own, name), statistics.median(getattr(each, name) for each in peers))
            for doing, name in doings.items()
        }
        doing = max(times, key=lambda each: times[each][0] - times[each][1])
        if times[doing][0] - times[doing][1] > max(culprits[0].waits_s.values()) / 2:
            its, theirs = map(units.duration, times[doing])
            finding += f" It spent {its} {doing}, against their {theirs}."
    yield finding


def _left_out(activities: Mapping[int, Activity]) -> Iterator[str]:
    if left_out := sum(each.left_out for each in activities.values()):
        yield f"The file for Perfetto leaves out the shortest {units.count(left_out, 'event')}."
