from flaxtune.system.console import Console


def test_a_notebook_gets_one_progress_line_that_messages_overwrite(monkeypatch, capsys):
    monkeypatch.setattr("flaxtune.system.console.NOTEBOOK_REFRESH_SECONDS", -1)
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    console = Console()
    console.show_progress("epoch 1", 2, 5)
    console.print_message("done")
    output = capsys.readouterr().err
    assert output.startswith("\repoch 1: 2 of 5")
    assert output.endswith("\rdone\n")
