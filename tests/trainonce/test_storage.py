from concurrent.futures import ThreadPoolExecutor

import pytest

from trainonce.errors import DamagedRecordError, NewerFormatError
from trainonce.storage import Storage


def test_of_many_who_create_one_record_exactly_one_wins(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        won = list(pool.map(lambda n: Storage().create(tmp_path / "record", {"by": n}), range(64)))

    assert won.count(True) == 1
    assert Storage().read(tmp_path / "record") == {"by": won.index(True)}
    assert [path.name for path in tmp_path.glob("*record*")] == ["record"]


@pytest.mark.parametrize(
    ("text", "error"),
    [('{"format": 2}', NewerFormatError), ("{}", DamagedRecordError), ('{"format": 1', DamagedRecordError)],
)
def test_a_record_that_cannot_be_understood_is_an_error_that_names_it(tmp_path, text, error):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(error, match=r"odd\.json"):
        Storage().read(tmp_path / "odd.json")
