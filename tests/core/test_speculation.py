from tepals.core.speculation import MODEL, Lookup, Pace


def pace(travel, compute):
    made = Pace()
    made.note_trip(travel + compute, travel, 1)
    return made


def test_lookup_follows_the_longest_match_through_its_own_drafts():
    lookup = Lookup([1, 2, 3, 4, 9, 2, 7, 1, 2])
    assert [lookup.propose(drafts) for drafts in ([], [3], [3, 4], [5])] == [(2, 3), (2, 4), (4, 9), None]


def test_drafts_are_pipelined_at_high_latency_and_must_pay_for_their_wait_at_low_latency():
    far, near = pace(0.2, 0.03), pace(0.001, 0.03)
    assert far.is_worth_sending_after(0.5, 0.012, True) and not far.is_worth_delaying_for([0.9], 0, 0.012)
    assert near.is_worth_delaying_for([0.9], 0, 0.005) and not near.is_worth_sending_after(0.9, 0.005, True)
    assert not near.is_worth_delaying_for([0.9], 0, 0.025) and not near.is_worth_delaying_for([0.15], 0, 0)


def test_load_shrinks_the_draft_window():
    assert pace(0.2, 0.03).is_worth_sending_after(0.3, 0, True) and not pace(0.2, 0.15).is_worth_sending_after(
        0.3, 0, True
    )


def test_a_drafter_that_is_never_right_is_dropped_and_tried_again_only_now_and_then():
    far, drafted = pace(0.2, 0.03), 0
    for _ in range(1000):
        tries = far.is_worth_sending_after(far.odds(MODEL), 0.012, True)
        far.note_token({MODEL: False} if tries else {})
        drafted += tries
    assert 10 < drafted < 120
