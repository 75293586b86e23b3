"""The command line. It parses and prints, and loads only the command that was asked for."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from haltwise.utils.errors import InputError, log, unknown
from haltwise.version import __version__

# Each command is the function of that name, in the module given here.
COMMANDS = {
    "study": ("pipeline", "Train, record, compare, diagnose, calibrate, time and report"),
    "train": ("pipeline", "Train one model"),
    "finetune": ("pipeline", "Fine-tune a pretrained encoder into a classifier that exits early"),
    "evaluate": ("pipeline", "Everything but training, for a pretrained model or your own"),
    "record": ("inference", "Record a model's trajectories"),
    "compare": ("analysis", "Compare all readouts on a validation and a test record"),
    "diagnose": ("analysis", "Say whether the readout or the trajectory is at fault"),
    "calibrate": ("analysis", "Choose and certify a policy"),
    "audit": ("analysis", "Check on a new record whether a policy still holds"),
    "predict": ("inference", "Answer inputs under a policy"),
    "generate": ("generate", "Generate text, with a depth for each token"),
    "calibrate-generation": ("generate", "Certify a policy for generation, from a file of prompts"),
    "bench": ("inference", "Measure a policy's time against full depth"),
    "export": ("pipeline", "Write a classifier and its policy as one ONNX file"),
    "report": ("pipeline", "Write a report for any records, or a study's again"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"haltwise {__version__}" if name == "--version" else _usage())
        return 0
    from haltwise.cli.output import Messages, complain, use_utf8

    use_utf8()
    log.addHandler(messages := Messages())
    log.setLevel(logging.INFO)
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        return _run(name, rest)
    except InputError as error:
        complain(f"error: {error}")
        return 2
    except BrokenPipeError:  # the reader has what it wants, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except OSError as error:
        complain(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 130
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        log.removeHandler(messages)


def _run(name: str, arguments: list[str]) -> int:
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    import tyro

    command = getattr(import_module(f"haltwise.cli.{COMMANDS[name][0]}"), name.replace("-", "_"))
    style = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
    return tyro.cli(command, prog=f"haltwise {name}", args=arguments, config=style) or 0


def _usage() -> str:
    commands = "\n".join(f"  {name:<21} {job}" for name, (_, job) in COMMANDS.items())
    return (
        "usage: haltwise COMMAND [OPTIONS]\n\nAdaptive depth for looped Transformers.\n\n"
        f"{commands}\n\nStart with: haltwise study quick\nEach command has its own --help."
    )
