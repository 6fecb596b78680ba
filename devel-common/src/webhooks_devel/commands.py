"""Airflow's command line, in the test process."""

from __future__ import annotations

import contextlib
import io
import json
from typing import Any, NamedTuple

from airflow.cli.cli_parser import get_parser


class Result(NamedTuple):
    out: str
    failure: str
    """What the command exited with. Empty if it succeeded."""

    def json(self) -> Any:
        return json.loads(self.out)


def airflow(*arguments: object) -> Result:
    args = get_parser().parse_args(list(map(str, arguments)))
    out = io.StringIO()
    try:
        with contextlib.redirect_stdout(out):
            args.func(args)
    except SystemExit as exit_:
        return Result(out.getvalue(), str(exit_.code))
    return Result(out.getvalue(), "")
