"""`recallrl COMMAND ...`"""

import dataclasses
import io
import os
import re
import signal
import sys
from contextlib import redirect_stderr
from copy import copy
from difflib import get_close_matches
from importlib.metadata import version
from typing import Annotated, Any

import tyro
from tyro.extras import subcommand_cli_from_dict

from recallrl.scripts.display import escape_control_characters
from recallrl.scripts.run_commands import Eval, Export, Watch
from recallrl.scripts.speed.command import Speed
from recallrl.scripts.sweep_commands import Adapt, Compare, Tune
from recallrl.scripts.training_commands import Sequence, Train, TrainingCommand

DESCRIPTION = "Memory for reinforcement-learning agents. --version prints the version."
COMMAND_CLASSES = (Train, Eval, Watch, Export, Compare, Tune, Adapt, Sequence, Speed)
COMMANDS: dict[str, Any] = {command.__name__.lower(): command for command in COMMAND_CLASSES}
EXTRAS = {"onnx": "onnx", "onnxscript": "onnx", "onnxruntime": "onnx", "distributed": "dask", "popgym": "popgym"}
EXTRAS |= {"tensorboard": "tensorboard", "optuna": "optuna"}


def _extract_options(arguments: list[str]) -> list[str]:
    return [token.partition("=")[0].replace("_", "-") for token in arguments if token.startswith("--")]


def _check_spelling(arguments: list[str]) -> None:
    """Raise ValueError with the closest match for an unknown command or option; tyro would list every candidate."""
    if not arguments or arguments[0].startswith("-"):
        return
    if arguments[0] in COMMANDS:
        names = [field.name.replace("_", "-") for field in dataclasses.fields(COMMANDS[arguments[0]])]
        valid = ["--help", *(prefix + name for name in names for prefix in ("--", "--no-") if name != "flags")]
        kind, tokens = "option", _extract_options(arguments)
    else:
        valid = list(COMMANDS)
        kind, tokens = "command", arguments[:1]
    for token in tokens:
        if token not in valid:
            raise ValueError(f"unknown {kind} {token}; did you mean {get_close_matches(token, valid, 1, 0)[0]}?")


def _make_help_class(command: type) -> Any:
    """Return a subclass of `command` whose help omits None, which only means that an option is unset."""
    fields = []
    for field in dataclasses.fields(command):
        if field.default in (None, ()) or field.default_factory is dict:
            metadata = getattr(field.type, "__metadata__", ())
            has_hint = any(getattr(annotation, "help_behavior_hint", None) for annotation in metadata)
            annotations = [tyro.conf.DisallowNone, tyro.conf.FlagConversionOff]
            annotations += [] if has_hint else [tyro.conf.arg(help_behavior_hint="")]
            fields.append((field.name, Annotated[field.type, *annotations], copy(field)))
    help_class = dataclasses.make_dataclass(command.__name__, fields, bases=(command,), frozen=True)
    help_class.__doc__ = command.__doc__
    return help_class


def parse_command(arguments: list[str]) -> Any:
    if arguments == ["--version"]:
        print(f"recallrl {version('recallrl')}")
        sys.exit(0)
    _check_spelling(arguments)
    commands, parser_errors = COMMANDS, io.StringIO()
    if {"-h", "--help"} & set(arguments):
        commands = {name: _make_help_class(command) for name, command in COMMANDS.items()}
    try:
        with redirect_stderr(parser_errors):
            command = subcommand_cli_from_dict(commands, prog="recallrl", description=DESCRIPTION, args=arguments)
    except SystemExit as parser_exit:
        if parser_exit.code:  # tyro's error panel, without colours and borders
            raise ValueError(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", "", parser_errors.getvalue())) from None
        raise
    if isinstance(command, TrainingCommand):
        names = [option.removeprefix("--").removeprefix("no-") for option in _extract_options(arguments)]
        return dataclasses.replace(command, flags=tuple(name.replace("-", "_") for name in names))
    return command


def _format_error(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (extra := EXTRAS.get(error.name or "")):
        return f"this command requires {error.name}; in the recallrl checkout, run: pip install '.[{extra}]'"
    has_user_message = isinstance(error, ValueError | OSError | FloatingPointError | ImportError)
    return " ".join((str(error) if has_user_message else f"{type(error).__name__}: {error}").split())


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe's encoding may not cover a run's name
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a sweep's workers save checkpoints
    if "" not in sys.path:
        sys.path.append("")  # for `--core module:Class`; last, so that user directories shadow no package
    try:
        parse_command(sys.argv[1:] if arguments is None else arguments).run()
    except KeyboardInterrupt as interruption:
        print(f"recallrl: {escape_control_characters(interruption) or 'interrupted'}", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("RECALLRL_TRACEBACK"):
            raise
        print(f"recallrl: error: {escape_control_characters(_format_error(error))}", file=sys.stderr)
        sys.exit(2)
