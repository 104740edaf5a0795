import pytest

from softmmp_torch.reports.terminal import as_text, print_table


def test_a_table_is_whole_in_a_narrow_terminal_and_its_cells_are_no_markup(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table(["class", "rows"], [["[bold]a:smile:", 1], ["x" * 60, 22], ["two\nlines", 3]])
    header, _, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["class", "rows"]
    assert rows == [["[bold]a:smile:", "1"], ["x" * 60, "22"], ["two\\nlines", "3"]]


@pytest.mark.parametrize(
    ("cell", "is_safe"),
    [("-1", True), ("+", True), ("007", True), ("-1+2", False), ("@a", False), (" =a", False)],
)
def test_only_formulas_are_escaped(cell, is_safe):
    assert as_text(cell) == (cell if is_safe else f"'{cell}")
