from flaxtune.system.text_table import format_table


def test_columns_beyond_the_terminal_width_wrap_into_another_block(monkeypatch):
    monkeypatch.setenv("COLUMNS", "12")
    assert format_table([["n", "one", "two", "three"], ["a", "1", "2", "3"]]).split("\n") == [
        *("n  one  two", "a    1    2", ""),
        *("n  three", "a      3"),
    ]
