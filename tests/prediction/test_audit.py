from tests.support import tickets


def test_wrong_labels_come_first_with_their_place_and_the_right_label(tunecrate, sorter_of, tmp_path):
    run = sorter_of()
    tunecrate("audit", run.path, output=tmp_path / "suspects.csv")
    rows = tickets.read(tmp_path / "suspects.csv")
    assert sorted(int(row["row"]) for row in rows) == list(range(2, 122))
    assert sorted(int(row["row"]) for row in rows[:3]) == [12, 22, 32]
    for row in rows[:3]:
        assert row["suggestion"] == tickets.TEAMS[row["message"].split()[-1]] != row["team"]
        assert int(row["id"]) == int(row["row"]) - 2
        assert row["source"].endswith("tickets.csv")
    assert "line 22" in (run.path / "report.html").read_text()


def test_conflicts_and_misspellings_are_named(train, tunecrate, tmp_path):
    rows = tickets.rows(60)
    rows[6]["team"] = "Slaes"
    rows += [rows[0], rows[0] | {"team": "Other"}]
    data = tickets.write(tmp_path / "rows.csv", rows)
    run = train(data=data, prompt_columns="message", completion_columns="team")
    tunecrate("audit", run.path, output=tmp_path / "suspects.csv", limit=2)
    listed = {row["row"]: (row["reason"], row["suggestion"]) for row in tickets.read(tmp_path / "suspects.csv")}
    assert listed["8"] == ("the label 'Slaes' looks misspelt", "Sales")
    assert listed["63"][0].startswith("the same prompt has another answer in rows.csv")
    assert listed["63"][1] == "Ships"


def test_free_text_is_ranked_too(train, tunecrate, tmp_path):
    rows = [{"prompt": row["message"], "completion": "the old boat sails home"} for row in tickets.rows(24)]
    rows[9]["completion"] = "QZ#K!"
    run = train(data=tickets.write(tmp_path / "rows.csv", rows), max_steps=24, classes=False)
    (first, *_) = tunecrate("audit", run.path, output=tmp_path / "suspects.jsonl", json=True).json["suspects"]
    assert first["place"].endswith("line 11")
    assert first["suggestion"] == "the old boat sails home"


def test_a_resumed_run_has_the_same_history(train):
    whole = train(save_steps=1)
    resumed = train(stop_at_step=2, exits=75).again(exits=0)
    assert (resumed.path / "examples.losses").read_bytes() == (whole.path / "examples.losses").read_bytes() != b""


def test_changed_data_is_judged_as_it_is_now(train, tunecrate, tmp_path):
    rows = tickets.rows(12)
    run = train(data=tickets.write(tmp_path / "rows.csv", rows), prompt_columns="message", completion_columns="team")
    tickets.write(tmp_path / "rows.csv", rows[1:])
    assert "rows.csv has changed" in tunecrate("audit", run.path, output=tmp_path / "suspects.csv").err
    lines = {int(row["id"]): int(row["row"]) for row in tickets.read(tmp_path / "suspects.csv")}
    assert lines == {number: number + 1 for number in range(1, 12)}
