import pytest

from softmmp_torch.reports.rejection import check_flags, parse_max_miss


def test_the_rates_are_read_by_label_and_a_label_may_hold_an_equals_sign():
    flags = ["0.1", "sick=0.01", "<=50K=0.2", "sick=0.01"]
    assert parse_max_miss(flags) == {None: 0.1, "sick": 0.01, "<=50K": 0.2}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_miss": ["sick"]}, "RATE or LABEL=RATE"),
        ({"max_miss": ["0.6"]}, "--max-miss must"),
        ({"max_miss": ["a=0.1", "a=0.2"]}, "two rates for 'a'"),
        ({"reject": 2}, "--reject must"),
        ({"reject": 0.5, "certainty": 0.9}, "goes with --max-error"),
    ],
    ids=str,
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(ValueError, match=message):
        check_flags(flags)
