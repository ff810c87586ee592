import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prediction.test_predict import read
from trainer.data.table_writer import Table

TEXTS = st.text(st.sampled_from("=+-@ \t\n\",;1aé東'"), max_size=8)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx", "jsonl", "parquet"])
@given(texts=st.lists(TEXTS, min_size=1, max_size=4))
def test_text_reads_back_and_is_never_a_formula(tmp_path_factory, suffix, texts):
    path = tmp_path_factory.getbasetemp() / f"written.{suffix}"
    table = Table(path, {"prediction": str})
    for text in texts:
        table.see({"prediction": text}, "")
    table.write(path, [({"prediction": text}, {"prediction": "ours"}) for text in texts])
    for text, row in zip(texts, read(path), strict=True):
        cell = row["prediction (input)"]
        assert row["prediction"] == "ours"
        if suffix in ("csv", "tsv"):
            assert cell in (text, f"'{text}")
            assert not (cell.strip().startswith(("=", "@")) and len(cell.strip()) > 1)
        else:
            assert cell == text
