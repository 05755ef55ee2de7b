import pytest

from recallrl.scripts.cli import main


def get_error_message(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2
    return line
