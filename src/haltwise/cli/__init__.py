"""The command line. It parses and prints, and loads only the command that was asked for."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from haltwise.cli.sharing import share_the_cores
from haltwise.utils.errors import InputError, log, unknown
from haltwise.version import __version__

# Each command is the function of that name, in the module given here.
COMMANDS = {
    "speedup": ("pipeline", "Make a model that you already run faster, with its answers certified"),
    "finetune": ("pipeline", "Train a pretrained model so that it can exit early"),
    "evaluate": ("pipeline", "Find and certify early exits for a pretrained model or your own"),
    "study": ("pipeline", "Train models from a recipe, and compare how early they can exit"),
    "export": ("pipeline", "Write a model and its policy as one ONNX file"),
    "predict": ("inference", "Answer inputs, stopping early under a policy"),
    "generate": ("generate", "Generate text, stopping each token early under a policy"),
    "train": ("pipeline", "Train one model from a recipe"),
    "record": ("inference", "Save what a model answers at every depth"),
    "compare": ("analysis", "Compare all the exit rules on two records"),
    "diagnose": ("analysis", "Say whether the exit rule or the model prevents earlier exits"),
    "calibrate": ("analysis", "Choose a policy on a record, with a guarantee on its accuracy"),
    "calibrate-generation": ("generate", "Choose a policy on prompts, with a guarantee on its text"),
    "audit": ("analysis", "Check on new data whether a policy's guarantee still holds"),
    "bench": ("inference", "Measure how much time a policy saves"),
    "report": ("pipeline", "Write an HTML report for any records, or a folder's again"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"haltwise {__version__}" if name == "--version" else _usage())
        return 0
    from haltwise.cli.output import Messages, complain, use_utf8
    from haltwise.utils.progress import silence

    share_the_cores()
    use_utf8()
    messages = Messages()
    log.addHandler(messages)
    log.setLevel(logging.INFO)
    on_terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    try:
        code = _run(name, rest)
        sys.stdout.flush()
        return code
    except InputError as error:
        complain(f"error: {error}")
        return 2
    except BrokenPipeError:  # the reader has what it wants, as `head` does
        silence(sys.stdout)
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
    style = (tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone, tyro.conf.PositionalMetavarFromFieldName)
    if {"-h", "--help"} & set(arguments):
        from haltwise.cli.help import grouped

        command = grouped(command)
        arguments = ["--help"]
    return tyro.cli(command, prog=f"haltwise {name}", args=arguments, config=style) or 0


def _usage() -> str:
    commands = "\n".join(f"  {name:<21} {job}" for name, (_, job) in COMMANDS.items())
    return (
        "usage: haltwise COMMAND [OPTIONS]\n\nEarly exit for Transformers: stop at an earlier loop or layer "
        "when the answer is already settled.\nA policy is the rule for when to stop.\n\n"
        f"{commands}\n\nStart with: haltwise study quick\nEach command has its own --help."
    )
