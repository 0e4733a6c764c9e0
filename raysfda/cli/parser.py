"""The argument parser. It imports only the standard library, so that --help is fast."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn, get_type_hints

from raysfda import __version__
from raysfda.config.options import DOMAIN_HELP, MODEL_HELP, Flag, Options
from raysfda.errors import InputError

_FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}
_SETTINGS_OPTIONS = ("data_root", "preset", "set")
_DATA_OPTIONS = ("source", "source_model", "target", "unseen", "validation", "test")
_RECIPE_HELP = "conmix, sticker, guided, shot, nrc, aad, or a YAML file"
_OVERWRITE_HELP = "replace an existing file that raysfda did not write, unless it is an input"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="raysfda", description="Adapt an image classifier to new images, without their labels.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_training_commands(subparsers)
    _add_import_command(subparsers)
    _add_model_commands(subparsers)
    _add_diagnostic_commands(subparsers)
    return parser


def _add_command(
    subparsers: Any, name: str, description: str, option_names: Iterable[str] = (), has_json: bool = False
) -> argparse.ArgumentParser:
    """Add a command with the given fields of `Options`. An omitted option keeps its default in the API."""
    command = subparsers.add_parser(name, help=description, description=description, argument_default=argparse.SUPPRESS)
    for option_name in option_names:
        flag = _FLAGS[option_name]
        command.add_argument(
            f"--{option_name.replace('_', '-')}",
            action="append" if flag.repeatable else "store",
            type=flag.type,
            metavar=flag.metavar,
            help=flag.help,
        )
    if has_json:
        command.add_argument("--json", action="store_true", help="print JSON")
    return command


def _add_training_commands(subparsers: Any) -> None:
    for name, description in (("tune", "search, select, distil and register"), ("run", "the same, with no search")):
        command = _add_command(subparsers, name, description, _FLAGS)
        command.add_argument("recipe", metavar="RECIPE", help=_RECIPE_HELP)
        command.epilog = "With no data options, it runs on built-in demo domains."

    option_names = ["source", "workers", *_SETTINGS_OPTIONS]
    command = _add_command(subparsers, "train-source", "train a source model for others to adapt", option_names)
    command.add_argument("recipe", metavar="RECIPE", help=_RECIPE_HELP)
    command.add_argument("--out", metavar="DIR", required=True, help="the new model directory")

    option_names = [name for name in _FLAGS if name not in (*_DATA_OPTIONS, "pool", "register", "out")]
    command = _add_command(subparsers, "benchmark", "run a data set's tasks and write a table", option_names)
    command.add_argument("recipe", metavar="RECIPE", help=_RECIPE_HELP)
    command.add_argument("domains", nargs="+", metavar="DOMAIN", help="the data set's labelled domains")
    command.add_argument("--out", metavar="DIR_OR_URI", required=True, help="the directory of the runs and tables")
    command.add_argument("--protocol", help="single-target (default), multi-target, multi-source or open-domain")
    command.add_argument("--seeds", nargs="+", type=int, metavar="N", help="default: 0")
    command.add_argument("--tasks", nargs="+", metavar="FROM:TO", help="only these; `rest` means the other domains")
    command.add_argument("--search", action="store_true", help="tune each task instead of running the defaults")


def _add_import_command(subparsers: Any) -> None:
    description = "make a model directory from a classifier trained elsewhere"
    command = _add_command(subparsers, "import-model", description, ["tracking_uri"])
    command.add_argument(
        "files",
        nargs="+",
        metavar="MODEL",
        help="a weights file; source_F, _B and _C; a transformers, timm or MLflow directory; a Hub name; models:/...",
    )
    command.add_argument("--out", metavar="DIR", required=True, help="the new model directory")
    command.add_argument("--classes", metavar="FILE", help="class names in output order, if the model has none")
    command.add_argument("--backbone", metavar="NAME", help="a timm or torchvision name, or package.module:function")
    command.add_argument(
        "--backbone-arg", dest="backbone_args", action="append", metavar="KEY=VALUE", help="an argument for --backbone"
    )
    command.add_argument("--head", metavar="LAYERS", help="a custom head, as in linear,relu,dropout,linear")
    command.add_argument("--weights-key", metavar="KEY", help="which of a checkpoint's sets of weights to import")
    command.add_argument("--ignore-keys", action="append", metavar="PREFIX", help="tensors that predictions do not use")
    command.add_argument("--trust-code", action="store_true", help="load a file that can run code, such as a pickle")
    command.add_argument("--image-size", metavar="PX", help="side of the crop, or HEIGHTxWIDTH (default: the model's)")
    command.add_argument("--resize", type=int, metavar="PX", help="side before the crop (default: 256 for 224)")
    command.add_argument("--resize-mode", help="shorter, as in Resize(256), or squash, as in Resize((256, 256))")
    command.add_argument("--interpolation", help="bilinear (default), bicubic, nearest or lanczos")
    for name in ("mean", "std"):
        command.add_argument(f"--{name}", nargs="+", metavar="X", help="for R, G and B, on a scale of 0 to 1")


def _add_model_commands(subparsers: Any) -> None:
    command = _add_command(subparsers, "predict", "label images", ["data_root", "tracking_uri"])
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("domain", metavar="DOMAIN", help=DOMAIN_HELP)
    command.add_argument("--out", metavar="FILE", required=True, help="a .csv or .parquet file")
    command.add_argument("--precision", choices=["fp32", "auto"], help="auto is faster, but may differ on near ties")
    command.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)

    option_names = ["data_root", "tracking_uri"]
    command = _add_command(subparsers, "evaluate", "measure accuracy on labelled images", option_names, has_json=True)
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("domains", nargs="+", metavar="DOMAIN", help=DOMAIN_HELP)

    command = _add_command(
        subparsers, "export", "write a model as ONNX, as pt2 or in its original format", ["tracking_uri"]
    )
    command.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    command.add_argument("--out", metavar="PATH", required=True, help="a file, or a directory if one was imported")
    command.add_argument("--format", choices=["onnx", "pt2", "original"], help="default: the extension of --out")
    command.add_argument("--overwrite", action="store_true", help=_OVERWRITE_HELP)


def _add_diagnostic_commands(subparsers: Any) -> None:
    command = _add_command(subparsers, "inspect", "check domains before a run", ["data_root"], has_json=True)
    command.add_argument("domains", nargs="+", metavar="DOMAIN", help=DOMAIN_HELP)
    command.add_argument("--image-size", type=int, metavar="PX", help="for the size of the store (default: 224)")

    command = _add_command(subparsers, "doctor", "check the cluster before a run", ["tracking_uri"], has_json=True)
    command.add_argument("--out", metavar="DIR_OR_URI", help="where runs will be written (default: under runs/)")

    command = _add_command(subparsers, "cache", "list or prune decoded images and features", has_json=True)
    command.add_argument("action", choices=["list", "prune"], help="prune deletes what no run is using")
    command.add_argument("--keep-gb", type=float, metavar="GB", help="stop pruning at this size (default: 0)")

    command = _add_command(subparsers, "report", "write OUT/report.html", ["tracking_uri"])
    command.add_argument("out", metavar="OUT")

    option_names = ["source", "source_model", "tracking_uri", *_SETTINGS_OPTIONS]
    _add_command(subparsers, "suitability", "DSM and TSM of each subsidiary task", option_names, has_json=True)
