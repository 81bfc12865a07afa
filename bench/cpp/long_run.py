"""Measures resident memory over 100,000 calls and 1,000 models. It exits with 1 where that grows."""

import subprocess

from ..support.arguments import Parser
from ..support.machine import BUILD


def main(parser: Parser) -> int:
    parser.parse_args()
    return subprocess.call(BUILD / "bench" / "long_run")
