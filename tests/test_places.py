from benchmarks import tiny


def test_a_name_on_the_data_volume_that_hides_a_local_one_is_noted_once(tunecrate, model, monkeypatch, tmp_path):
    for folder, rows in (("data", 3), ("outputs", 5)):
        (tmp_path / folder).mkdir()
        tiny.write_rows(tmp_path / folder / "chats.jsonl", tiny.chats(rows))
    monkeypatch.setenv("TUNECRATE_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path / "outputs")
    note = f"is read from {tmp_path}/data/chats.jsonl. For {tmp_path}/outputs/chats.jsonl, give that whole path."

    hiding = tunecrate("preview", model=model, data="chats.jsonl")
    assert hiding.err.count(note) == 1
    assert "3  rows read" in hiding.out + hiding.err

    whole = tunecrate("preview", model=model, data=tmp_path / "outputs" / "chats.jsonl")
    assert "is read from" not in whole.err
    assert "5  rows read" in whole.out + whole.err
