"""Payloads are read and written without changing a number."""

import pytest

from jobs.payload import dumps, loads


@pytest.mark.parametrize(
    "number", ["0", "-7", "1.10", "0." + "3" * 60, "9" * 3999, "9" * 131_000], ids=len
)
def test_a_number_comes_out_as_it_went_in(number):
    text = f'{{"n":[{number},true,null,"é"]}}'
    assert dumps(loads(text)) == text
