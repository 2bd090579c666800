from nbdist.head.automatic.margin import margin, rate_of

GB = 10**9


def test_a_two_minute_job_has_most_of_its_time_for_work():
    ample, tight = margin(10**6, 1, None, 0.01)
    assert 10 < tight < ample < 40


def test_the_margin_covers_the_writing_and_the_steps_that_a_stop_takes():
    assert margin(100 * GB, 2, GB, 0).tight > 100
    assert margin(0, 2, GB, 60).tight > 120
    assert margin(100 * GB, 8, None, 0) < margin(100 * GB, 1, None, 0)


def test_only_a_large_save_tells_the_rate():
    assert rate_of(1000, 2.0) is None
    assert rate_of(4 * GB, 2.0) == 2 * GB
